"""An export as the encoder of a U-Net in segmentation_models_pytorch: `segment_smp.py EXPORT`."""

import sys

import segmentation_models_pytorch as smp
import timm
import torch
from torch.nn import functional as F


def build(export, classes):
    """Return the model, and the mean and standard deviation to normalise its images by."""
    name = f"local-dir:{export}"
    # smp uses timm's `features_only` form of a model, which renames and drops a few keys.
    features = timm.create_model(name, pretrained=True, features_only=True)
    inputs = features.pretrained_cfg
    model = smp.Unet(f"tu-{inputs['architecture']}", encoder_weights=None, classes=classes)
    model.encoder.model.load_state_dict(features.state_dict())
    return model, inputs["mean"], inputs["std"]


if __name__ == "__main__":
    model, _, _ = build(sys.argv[1], classes=5)
    images, masks = torch.randn(2, 3, 64, 64), torch.randint(5, (2, 64, 64))  # yours go here
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loss = F.cross_entropy(model(images), masks)
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f}")
