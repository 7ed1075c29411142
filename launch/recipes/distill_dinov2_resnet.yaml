# Distil DINOv2-S into ResNet-18 at stride 16
method: distill
distill: facebook/dinov2-small
pretrained: resnet18.a1_in1k
output_stride: 16
batch_size: 128
iters: 10000
lr: 2.0e-3
weight_decay: 0.05
head_lr_scale: 1
freeze_encoder_steps: 0
freeze_bn: false
