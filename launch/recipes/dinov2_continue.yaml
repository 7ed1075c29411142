# Continue DINOv2's weights; give it --pretrained
# These are the defaults for pretrained weights, but with one learning rate at any batch.
method: dinov2
batch_size: 64
iters: 5000
prototypes: 1024
head_hidden_dim: 1024
targets: sinkhorn
drop_path: 0
teacher_momentum: 0.98
teacher_temp: 0.04
scale_lr: false
lr: 1.0e-4
weight_decay_end: null
