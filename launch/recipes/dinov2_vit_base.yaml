# DINOv2 ViT-B, the authors' short schedule
method: dinov2
arch: vit_base_patch14_dinov2
batch_size: 2048
iters: 125000
