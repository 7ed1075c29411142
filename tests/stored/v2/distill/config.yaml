version: 1
method: distill
data:
- /mnt/v2/masks
data_repeats:
image_key:
cache_dir:
cache_size:
output_dir: /mnt/v2/distill
seed: 0
workers: 0
print_freq: 10
log_keys: true
report_to:
profile: false
epochs:
iters: 6
time_limit:
timeout: 600.0
save_every: 9
keep: 1
arch: stored_resnet
pretrained:
output_stride: 8
stop_grad_conv1: false
freeze_blocks: 0
freeze_bn: false
drop_path:
cropsize: 16
cropwidth:
crop_min: 0.3
blur: true
crop_max:
crop_ratio:
jitter:
jitter_p:
grey_p:
blur_p:
blur_sigma:
solarize_p:
solarize_threshold:
hflip_p:
vflip_p:
rot90_p:
augment:
augment_on: host
mean:
std:
sync_bn: true
sync_bn_scope: job
activation_checkpointing: false
compile: false
batch_size: 4
grad_accum: 1
optimizer: adamw
lr: 0.02
scale_lr: false
weight_decay: 0.05
weight_decay_end:
decay_norm_bias: false
layer_decay: 1.0
clip_grad: 1.0
device: auto
ds_config: zero3
teacher_placement: device
precision: fp32
val_data:
- /mnt/v2/masks
eval_every: 1
crop_pct: 1.0
distill: /mnt/v2/exports/timm
teacher_arch: stored_vit
patch_loss: cosine
patch_weight: 1.0
pooled_weight: 0.1
warmup_ratio: 0.05
momentum: 0.9
