"""DINO's and DINOv2's own files, and the architecture that starting weights imply."""

import pytest
import timm
import torch

import outrigger
from outrigger.methods.registry import METHODS
from outrigger.models.pretrained.loading import load_pretrained
from outrigger.settings.shipped_files import shipped_recipes
from outrigger.training.implied_architecture import with_implied_arch
from outrigger.training.recipes import resolve
from support.weight_samples import (
    probe_images,
    published,
    reference_error,
    reference_values,
    write_timm_folder,
)


def settings_for(source, **values):
    given = {"data": "unused", "output_dir": "unused", "pretrained": str(source)}
    return with_implied_arch(resolve(given | values))


@pytest.mark.parametrize(
    ("name", "arch", "head"),
    [
        ("dinov2_vits14_reg4", "vit_small_patch14_reg4_dinov2", None),
        ("dinov2_teacher_chunked", "vit_small_patch16_dinov2", "dino_head"),
        ("dino_vits16_teacher", "vit_small_patch16_224", "head"),
    ],
)
@torch.no_grad()
def test_a_layout_exports_and_starts_a_run_without_naming_its_architecture(
    tmp_path, name, arch, head
):
    with published(name, tmp_path) as path:
        assert outrigger.main(["export", path, str(tmp_path / "out"), "--cropsize", "224"]) == 0
        settings = settings_for(path, method="dinov2", prototypes=4096)
        method = METHODS["dinov2"].build(settings)
        line = load_pretrained(path, settings.arch, method.student, method.teacher)
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    assert settings.arch == arch
    assert reference_error(name, exported(probe_images())) < 1e-4
    assert reference_error(name, method.teacher.eval().encoder(probe_images())) < 1e-4
    assert method.teacher.mask_token.any() == name.startswith("dinov2")
    assert ("left fresh: dino_head" in line) == (head is None)
    if head:
        expected = reference_values(f"{head}.last_layer.weight_v", (4096, 256))
        assert torch.equal(method.teacher.dino_head.last_layer.weight_v, expected)


def test_weights_imply_their_architecture_unless_one_is_given_or_the_default_is_theirs(tmp_path):
    write_timm_folder(tmp_path / "vit", "test_vit")
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "resnet.pth")
    torch.save({"unknown.weight": torch.ones(1)}, tmp_path / "unknown.pth")
    assert settings_for(tmp_path / "vit").arch == "test_vit"
    assert settings_for(tmp_path / "vit", arch="resnet50").arch == "resnet50"
    assert settings_for(tmp_path / "resnet.pth", method="semcl").arch == "resnet18"
    assert settings_for(tmp_path / "unknown.pth").arch == "resnet50"
    assert settings_for("vit_small_patch16_dinov3.lvd1689m").arch == "vit_small_patch16_dinov3"
    # The method's own name for it brings a drop-path rate.
    assert settings_for("swin_tiny_patch4_window7_224.ms_in22k", method="semcl").arch == "swin_tiny"


def test_the_long_recipe_builds_the_authors_vit_l():
    """Their vitl14.yaml widens only the class token's bottleneck, and has a fused SwiGLU."""
    given = {"data": "unused", "output_dir": "unused"}
    with torch.device("meta"):
        student = (
            METHODS["dinov2"].build(resolve(given, shipped_recipes()["dinov2_vit_large"])).student
        )
    mlp = student.encoder.blocks[23].mlp
    assert (mlp.fc1.weight.shape, mlp.fc2.weight.shape) == ((2 * 2736, 1024), (1024, 2736))
    assert isinstance(mlp.act, torch.nn.SiLU) and student.encoder.blocks[0].attn.num_heads == 16
    assert [one.shape for one in student.prototypes()] == [(131_072, 384), (131_072, 256)]
    for size in ("small", "base"):  # 32 GPUs of 64 images
        assert resolve(given, shipped_recipes()[f"dinov2_vit_{size}"]).effective_batch == 2048
