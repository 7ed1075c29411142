import pytest
import torch
from torch import nn

from outrigger.models.backbone import Backbone
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import build_encoder
from outrigger_data.errors import UserError
from support.small_runs import register_models


@pytest.mark.parametrize(
    ("arch", "options", "shape", "is_averaged"),
    [
        ("test_resnet", {}, (2, 2, 96), True),
        ("test_resnet", {"output_stride": 8}, (8, 8, 96), True),
        ("mobilenetv3_small_050", {}, (2, 2, 288), False),
        ("test_vit", {}, (4, 4, 64), False),
        ("test_vit2", {"extra_sizes": [96]}, (4, 6, 64), False),
        ("small_dinov3", {}, (4, 6, 32), True),
        ("small_swin", {"cropsize": 32}, (4, 4, 16), True),
        ("swin_tiny", {"extra_sizes": [128]}, (2, 4, 768), True),
        ("torchvision:resnet18", {}, (2, 3, 512), True),
        ("torchvision:shufflenet_v2_x0_5", {}, (2, 2, 1024), True),
        ("torchvision:swin_t", {}, (2, 2, 768), True),
        ("torchvision:vit_b_32", {}, (2, 2, 768), False),
    ],
)
@torch.no_grad()
def test_the_map_is_the_last_one_and_the_pooled_features_are_unchanged(
    arch, options, shape, is_averaged
):
    register_models()
    encoder = build_encoder(arch, **{"cropsize": 64} | options)
    module, height = encoder.module.eval(), encoder.spec.cropsize
    pixels = torch.randn(2, 3, height, height * shape[1] // shape[0])
    expected, keys = module(pixels), module.state_dict().keys()
    assert Backbone(module).map_width(encoder.spec) == shape[2]
    pooled, cells = Backbone(module).pooled_and_map(pixels)
    assert cells.shape == (2, *shape) and module.state_dict().keys() == keys
    assert torch.equal(pooled, expected) and torch.equal(module(pixels), expected)
    if is_averaged:
        torch.testing.assert_close(cells.mean(dim=(1, 2)), pooled)


@torch.no_grad()
def test_a_vits_cells_lie_where_their_patches_do():
    encoder = build_encoder("test_vit2", 64, extra_sizes=[96])
    encoder.module.blocks = nn.Identity()
    pixels = torch.zeros(2, 3, 64, 96)
    pixels[1, :, 16:32, 64:80] = 1
    blank, marked = Backbone(encoder.module.eval()).pooled_and_map(pixels)[1]
    assert (blank != marked).any(dim=2).nonzero().tolist() == [[1, 4]]


def test_a_plug_ins_map_is_the_one_that_it_pools_and_looking_changes_no_statistics():
    layers = nn.Conv2d(3, 5, 3, 2), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    module = nn.Sequential(*layers)
    assert Backbone(module).map_width(EncoderSpec("mine", 9)) == 5
    assert layers[1].training and layers[1].num_batches_tracked == 0
    assert Backbone(module).pooled_and_map(torch.randn(2, 3, 9, 9))[1].shape == (2, 4, 4, 5)


@pytest.mark.parametrize("arch", ["pit_ti_224", "coat_tiny"])
def test_an_encoder_that_ends_in_no_grid_is_refused(arch):
    encoder = build_encoder(arch, 224)
    with pytest.raises(UserError, match=f"{arch} gives no feature map"):
        Backbone(encoder.module).map_width(encoder.spec)


@pytest.mark.parametrize(
    ("arch", "size", "layers", "sides"),
    [
        ("torchvision:resnet18", 256, "layer1.1 layer2.1 layer3.1", [64, 32, 16, 8]),
        ("vit_tiny_patch16_224", 32, "blocks.2 blocks.5 blocks.8", [2, 2, 2, 2]),
        ("small_swin", 32, "layers.0.blocks.1 layers.1.blocks.0", [8, 4, 4]),
    ],
)
def test_the_maps_that_trained_heads_read_stay_the_same(arch, size, layers, sides):
    register_models()
    with torch.device("meta"):
        encoder = build_encoder(arch, size)
        backbone = Backbone(encoder.module)
        taps = backbone.taps(encoder.spec)
        maps = backbone.feature_maps(torch.zeros(2, 3, size, size), taps)
    assert [tap.layer for tap in taps] == layers.split()
    widths = [*(tap.width for tap in taps), encoder.width]
    assert [one.shape for one in maps] == [(2, w, s, s) for w, s in zip(widths, sides, strict=True)]
    assert not any(layer._forward_hooks for layer in encoder.module.modules())
