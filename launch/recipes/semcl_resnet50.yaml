# SemCL on ResNet-50, dilated for DeepLabV3+
# The settings are the published Swin-T run's. It starts from MoCo v3's 1000-epoch weights, heads
# and teacher included.
method: semcl
arch: resnet50
output_stride: 16
moco_m_cos: true
batch_size: 64
iters: 30000
lr: 1.5e-4
weight_decay: 0.1
decay_norm_bias: true
head_lr_scale: 1
freeze_encoder_steps: 0
freeze_bn: false
