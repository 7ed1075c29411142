# SemCL on Swin-T, as published
# That run took the pairs of VOC, ADE20K and COCO-Stuff together, and Swin's ImageNet-22k weights.
# Its command also has --stop-grad-conv1, which did nothing there and would freeze here.
method: semcl
arch: swin_tiny
moco_m_cos: true
batch_size: 64
iters: 30000
lr: 1.5e-4
weight_decay: 0.1
decay_norm_bias: true
layer_decay: 1
head_lr_scale: 1
freeze_encoder_steps: 0
freeze_bn: false
