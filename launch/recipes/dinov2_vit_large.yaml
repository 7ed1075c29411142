# DINOv2 ViT-L/14, the authors' long schedule
method: dinov2
arch: vit_large_patch14_swiglu_dinov2
batch_size: 3072
iters: 625000
prototypes: 131072
head_bottleneck_dim: 384
separate_ibot_head: true
ibot_bottleneck_dim: 256
targets: sinkhorn
drop_path: 0.4
layer_decay: 1
lr: 2.0e-4
warmup_ratio: 0.16
teacher_temp_warmup_ratio: 0.06
freeze_last_layer_ratio: 0.002
weight_decay_end: 0.2
teacher_momentum: 0.994
