version: 1
method: mocov3
data:
- shards
output_dir: run
seed: 0
workers: 0
print_freq: 10
log_keys: true
epochs:
iters: 4
save_every:
keep: 3
arch: small_resnet
pretrained:
output_stride:
stop_grad_conv1: false
cropsize: 16
crop_min: 0.08
blur: true
sync_bn: true
activation_checkpointing: false
batch_size: 6
grad_accum: 1
optimizer: sgd
lr: 0.1
weight_decay: 1e-06
clip_grad: 0.0
ds_config: zero1
precision: fp32
val_data:
eval_every:
crop_pct: 0.875
warmup_epochs: 0.2
momentum: 0.9
moco_dim: 8
moco_mlp_dim: 21
moco_m: 0.99
moco_m_cos: true
moco_t: 1.0
