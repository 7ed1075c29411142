version: 1
method: semcl
data:
- /mnt/v2/pairs
data_repeats:
image_key:
cache_dir:
cache_size:
output_dir: /mnt/v2/semcl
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
pretrained: /mnt/v2/exports/timm
output_stride:
stop_grad_conv1: false
freeze_blocks: 0
freeze_bn: false
drop_path:
cropsize: 16
cropwidth:
crop_min: 0.08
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
lr: 0.5
scale_lr: true
weight_decay: 0.1
weight_decay_end:
decay_norm_bias: true
layer_decay: 1.0
clip_grad: 0.0
device: auto
ds_config: zero1
teacher_placement: device
precision: fp32
val_data:
eval_every:
crop_pct: 1.0
moco_dim: 6
moco_mlp_dim: 8
moco_m: 0.8
moco_m_cos: false
moco_t: 0.2
loss_mode: paired
warmup_ratio: 0.125
crop_object: 0.0
