# SemCL on ResNet-18, for a few hundred photos
# docs/methods/semcl.md has the measurements; check yours by --val-data.
method: semcl
pretrained: resnet18.a1_in1k
freeze_bn: true
cropsize: 96
batch_size: 16
iters: 60
scale_lr: false
lr: 1.0e-4
moco_mlp_dim: 1024
head_lr_scale: 1
freeze_encoder_steps: 0
weight_decay: 0.1
decay_norm_bias: true
