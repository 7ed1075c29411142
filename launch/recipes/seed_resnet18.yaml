# SEED into ResNet-18; give it --distill
# The published 200-epoch run, whose teacher is MoCo v2's ResNet-50. The defaults give the rest:
# batch 256, SGD at 0.03, a cosine schedule, a queue of 65,536.
method: seed
arch: resnet18
