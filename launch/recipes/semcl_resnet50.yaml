# SemCL on ResNet-50, with the settings of the published Swin-T run. It starts from MoCo v3's
# 1000-epoch weights, heads and teacher included, and is dilated for DeepLabV3+.
method: semcl
arch: resnet50
output_stride: 16
moco_m_cos: true
