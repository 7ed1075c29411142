"""A ResNet-50 as the backbone of torchvision's DeepLabV3, as SemCL's authors use theirs.

outrigger export RUN backbone.pth
python segment_deeplab.py backbone.pth
"""

import sys

import torch
from torch.nn import functional as F
from torchvision.models.segmentation import deeplabv3_resnet50


def build(backbone, classes):
    """DeepLabV3 dilates it to stride 8. The weights fit whatever stride they were trained at."""
    model = deeplabv3_resnet50(weights_backbone=None, num_classes=classes)
    model.backbone.load_state_dict(torch.load(backbone))
    return model


if __name__ == "__main__":
    model = build(sys.argv[1], classes=21)
    images, masks = torch.randn(2, 3, 64, 64), torch.randint(21, (2, 64, 64))  # yours go here
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loss = F.cross_entropy(model(images)["out"], masks, ignore_index=255)
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
