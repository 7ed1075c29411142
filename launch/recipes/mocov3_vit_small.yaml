# MoCo v3 ViT-S, 300 epochs, as published
# It was also published at a batch of 1024.
method: mocov3
arch: vit_small
batch_size: 4096
epochs: 300
warmup_epochs: 40
optimizer: adamw
lr: 1.5e-4
weight_decay: 0.1
moco_t: 0.2
moco_m_cos: true
stop_grad_conv1: true
