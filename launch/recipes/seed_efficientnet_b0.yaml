# SEED's published 200-epoch run for this student. Give the teacher with --distill; the paper's is
# MoCo v2's ResNet-50. The method's defaults give the rest: batch 256, SGD at 0.03, a cosine
# schedule, a queue of 65,536.
method: seed
arch: efficientnet_b0
