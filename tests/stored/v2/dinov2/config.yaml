version: 1
method: dinov2
data:
- /mnt/v2/scenes
data_repeats:
image_key:
cache_dir:
cache_size:
output_dir: /mnt/v2/dinov2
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
arch: stored_vit
pretrained:
output_stride:
stop_grad_conv1: false
freeze_blocks: 0
freeze_bn: false
drop_path: 0.2
cropsize: 16
cropwidth:
crop_min: 0.32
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
lr: 0.01
scale_lr: false
weight_decay: 0.04
weight_decay_end: 0.4
decay_norm_bias: false
layer_decay: 0.9
clip_grad: 3.0
device: auto
ds_config: zero2
teacher_placement: device
precision: fp32
val_data:
- /mnt/v2/scenes
eval_every: 1
crop_pct: 1.0
local_crops: 2
local_cropsize: 8
prototypes: 16
head_hidden_dim: 12
head_bottleneck_dim: 6
separate_ibot_head: false
targets: center
ibot_weight: 1.0
koleo_weight: 0.1
koleo_group: 64
teacher_momentum: 0.8
teacher_temp: 0.3
warmup_teacher_temp: 0.2
teacher_temp_warmup_ratio: 0.3
warmup_ratio: 0.1
freeze_last_layer_ratio: 0.01
patch_embed_lr_scale: 0.2
momentum: 0.9
