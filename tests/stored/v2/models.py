from timm.models import register_model, resnet, vision_transformer
from torch import nn


@register_model
def stored_vit(pretrained=False, **options):
    shape = {"patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
    shape |= {"img_size": 16, "dynamic_img_size": True, "init_values": 0.5}
    return vision_transformer._create_vision_transformer("stored_vit", pretrained, **shape | options)


@register_model
def stored_resnet(pretrained=False, **options):
    shape = {"block": resnet.BasicBlock, "layers": (1, 1, 1, 1), "channels": (3, 3, 4, 5)}
    shape |= {"stem_type": "deep", "stem_width": 2, "act_layer": nn.SiLU, "zero_init_last": False}
    return resnet._create_resnet("stored_resnet", pretrained, **shape | options)
