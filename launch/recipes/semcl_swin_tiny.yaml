# SemCL's published Swin-T run, on the pairs of VOC, ADE20K and COCO-Stuff together. It starts from
# Swin's ImageNet-22k weights. The method's defaults give the rest: batch 64, 30,000 updates,
# AdamW at 1.5e-4, decay 0.1, temperature 0.2.
# The published command also has --stop-grad-conv1, which did nothing there and would freeze here.
method: semcl
arch: swin_tiny
moco_m_cos: true
