# DINOv2 from random weights, with the authors' short schedule. To continue released weights, use
# dinov2_continue.yaml: this learning rate destroys them.
method: dinov2
arch: vit_base_patch14_dinov2
batch_size: 2048
iters: 125000
