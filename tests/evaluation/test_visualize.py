import numpy as np
import pytest
import torch
from PIL import Image

from outrigger.cli.main import main
from outrigger.evaluation.activation_maps import ActivationMaps
from outrigger.models.encoders import build_encoder
from support.labelled_sets import write_model
from support.weight_samples import moco_networks, write_run

MEAN_COLOUR = (124, 116, 104)


def scene(height=120, width=200):
    """A blank image with something in its top right corner."""
    image = np.full((height, width, 3), MEAN_COLOUR, np.uint8)
    corner = image[: height // 2, width // 2 :]
    corner[:] = np.random.default_rng(0).integers(200, 256, corner.shape)
    return image


@pytest.mark.parametrize(
    ("arch", "size"),
    [
        ("resnet10t", 192),
        ("torchvision:resnet18", 192),
        ("swin_tiny", 128),
        ("torchvision:swin_t", 128),
    ],
)
def test_the_heat_lies_where_the_image_is_not_blank(arch, size):
    torch.manual_seed(0)
    assert_top_right_is_hot(ActivationMaps(build_encoder(arch, size)).heat(scene()))


@torch.no_grad()
def averaging_vit(arch):
    """A ViT whose class token is the mean of its patches; a random one mixes them at random."""
    torch.manual_seed(0)
    encoder = build_encoder(arch, 64)
    vit = encoder.module
    for parameter in vit.blocks.parameters():
        if parameter.ndim == 2:
            parameter.zero_()
    vit.patch_embed.proj.bias.normal_()
    attention = vit.blocks[-1].attn
    attention.qkv.weight[-encoder.width :] = attention.proj.weight[:] = torch.eye(encoder.width)
    return encoder


@pytest.mark.parametrize("arch", ["test_vit", "deit_tiny_distilled_patch16_224"])
def test_a_vits_heat_lies_on_the_patches_that_feed_its_class_token(arch):
    assert_top_right_is_hot(ActivationMaps(averaging_vit(arch)).heat(scene()))


def assert_top_right_is_hot(heat):
    assert heat.shape == (120, 200) and heat.min() >= 0 and 0.9 < heat.max() <= 1
    quarters = heat.reshape(2, 60, 2, 100).mean(axis=(1, 3)).ravel()
    assert quarters[1] > 1.5 * np.delete(quarters, 1).max()


def test_images_with_one_stem_each_get_a_map_of_their_own_size(tmp_path):
    run = write_run(tmp_path / "run", *moco_networks(size=64))
    sizes = {"a/cat.jpg": (40, 30), "b/cat.jpg": (50, 30), "b/Cat.png": (60, 30)}
    for name, (width, height) in sizes.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(scene(height, width)).save(tmp_path / name)
    images = [str(tmp_path / name) for name in sizes]
    assert main(["visualize", str(run), *images, "--output-dir", str(tmp_path / "maps")]) == 0
    written = {
        path.name: np.array(Image.open(path)).shape for path in (tmp_path / "maps").iterdir()
    }
    assert written == {
        "cat.cam.png": (30, 40, 3),
        "cat-2.cam.png": (30, 50, 3),
        "Cat-3.cam.png": (30, 60, 3),
    }


def test_an_unreadable_image_is_named_before_anything_is_written(tmp_path, capsys):
    (tmp_path / "notes.jpg").write_text("not an image")
    flags = [str(tmp_path / "notes.jpg"), "--output-dir", str(tmp_path / "maps")]
    write_model(tmp_path / "model")
    assert main(["visualize", str(tmp_path / "model"), *flags]) == 1
    assert "notes.jpg is not a readable image" in capsys.readouterr().err
    assert not (tmp_path / "maps").exists()


def test_principal_components_tell_regions_apart_in_colours_that_the_images_share(tmp_path):
    write_model(tmp_path / "model")
    images = [tmp_path / "a.png", tmp_path / "b.png"]
    for path, pixels in zip(images, (scene(), scene()[::-1]), strict=True):
        Image.fromarray(pixels).save(path)
    words = "visualize", tmp_path / "model", *images, "--pca", "--cropsize", 320
    assert main([*map(str, words), "--output-dir", str(tmp_path)]) == 0
    first, second = (np.array(Image.open(tmp_path / f"{n}.pca.png"), float) for n in "ab")
    assert first.shape == (120, 200, 3)
    assert abs(first[30, 150] - first[90, 50]).max() > 100
    assert abs(first[30, 150] - second[90, 150]).max() < 50
