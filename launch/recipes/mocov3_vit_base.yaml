# MoCo v3 ViT-B, 300 epochs, as published
method: mocov3
arch: vit_base
batch_size: 4096
epochs: 300
warmup_epochs: 40
optimizer: adamw
lr: 1.5e-4
weight_decay: 0.1
moco_t: 0.2
moco_m_cos: true
stop_grad_conv1: true
