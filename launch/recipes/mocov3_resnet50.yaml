# MoCo v3 ResNet-50, 100 epochs, as published
# The defaults give the rest: batch 4096, LARS at 0.6, decay 1e-6, 10 epochs of warm-up, temperature 1.
method: mocov3
arch: resnet50
moco_m_cos: true
crop_min: 0.2
