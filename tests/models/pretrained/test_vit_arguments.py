"""A ViT keeps its whole position table, and is trained, scored and exported by one pooling."""

import onnxruntime
import pytest
import timm
import torch
from timm.models import VisionTransformer

import outrigger
from outrigger.checkpoint.format import find_checkpoint
from outrigger.methods.registry import METHODS
from outrigger.training.implied_architecture import with_implied_arch
from outrigger.training.recipes import resolve
from outrigger.training.resuming import load_networks
from outrigger.training.starting_networks import _start
from support.weight_samples import (
    card_code,
    moco_networks,
    noise,
    trained,
    write_run,
    write_timm_folder,
)

TINY = {"embed_dim": 32, "depth": 2, "num_heads": 2}
HEADS = {"prototypes": 8, "head_hidden_dim": 8, "head_bottleneck_dim": 8, "targets": "sinkhorn"}


def built(checkpoint=None, model_args=None, **values):
    given = {"data": "unused", "output_dir": "unused", "method": "dinov2", "cropsize": 32}
    settings = with_implied_arch(resolve(given | HEADS | values), checkpoint)
    settings._model_args = settings._model_args | (model_args or {})
    return METHODS["dinov2"].build(settings)


def started(**values):
    _start(method := built(**values))
    return method


def in_timm(folder, **options):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()


@torch.no_grad()
def test_the_whole_table_lasts_through_a_run_its_resume_and_its_exports(tmp_path):
    write_timm_folder(source := tmp_path / "source", "vit_tiny_patch16_224", **TINY)
    original = in_timm(source, num_classes=0, dynamic_img_size=True)
    run = write_run(tmp_path / "run", *[started(pretrained=str(source)).student] * 2)
    resumed = built(checkpoint := find_checkpoint(run), arch="vit_tiny_patch16_224")
    load_networks(checkpoint, resumed)
    exported = in_timm(outrigger.export(run, tmp_path / "out"))
    assert timm.data.resolve_model_data_config(exported)["input_size"] == (3, 32, 32)
    for module in (
        resumed.student.encoder.eval(),
        outrigger.load(run),
        outrigger.load(source, cropsize=32),
        started(pretrained=str(tmp_path / "out"), cropsize=48).teacher.encoder.eval(),
        exported,
    ):
        assert torch.equal(module.pos_embed, original.pos_embed)
        for size in (32, 224):
            torch.testing.assert_close(module(noise(size)), original(noise(size)))
    session = onnxruntime.InferenceSession(outrigger.export(run, tmp_path / "m.onnx"))
    for size in (32, 224):
        (features,) = session.run(None, {"pixel_values": noise(size).numpy()})
        torch.testing.assert_close(torch.tensor(features), original(noise(size)), atol=1e-4, rtol=0)


def test_a_bare_file_keeps_a_table_of_another_size_than_its_architectures(tmp_path):
    model = timm.create_model("test_vit", num_classes=0, img_size=96)
    torch.save(model.state_dict(), file := tmp_path / "vit.pth")
    student = started(pretrained=str(file), arch="test_vit").student
    for module in (outrigger.load(file, arch="test_vit"), student.encoder):
        assert torch.equal(module.pos_embed, model.pos_embed)


@torch.no_grad()
def test_transformers_gets_the_table_at_the_crop_size_and_gives_our_features_there(tmp_path):
    import transformers

    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(image_size=140, patch_size=14, **shape)
    trained(transformers.Dinov2Model(config)).save_pretrained(source := tmp_path / "source")
    student = started(pretrained=str(source), cropsize=42).student.eval()
    out = outrigger.export(
        write_run(tmp_path / "run", student), tmp_path / "out", format="transformers"
    )
    exec(card_code(out), scope := {})
    assert student.encoder.pos_embed.shape[1] == 1 + 10 * 10
    assert scope["model"].embeddings.position_embeddings.shape[1] == 1 + 3 * 3
    torch.testing.assert_close(scope["model"](noise(42)).pooler_output, student.encoder(noise(42)))


def test_a_stored_run_keeps_its_shrunk_table(tmp_path):
    student = built(arch="vit_tiny_patch16_224", model_args=TINY).student
    run = write_run(tmp_path, student, student, pretrained="vit_tiny_patch16_224.augreg_in21k")
    checkpoint = find_checkpoint(run)
    load_networks(checkpoint, resumed := built(checkpoint, pretrained="gone"))
    for module in (resumed.student.encoder, outrigger.load(run), outrigger.load(run, cropsize=64)):
        assert torch.equal(module.pos_embed, student.encoder.pos_embed)
        assert module.pos_embed.shape[1] == 1 + 2 * 2


def test_a_plug_ins_vit_that_fixes_its_own_arguments_trains_and_loads(tmp_path):
    @timm.models.register_model
    def fixed_vit(pretrained=False, **given):
        given = {
            key: value
            for key, value in given.items()
            if "pretrained" not in key and value is not None
        }
        return VisionTransformer(img_size=32, global_pool="avg", **TINY, **given)

    student = built(arch="fixed_vit", local_crops=0).student.eval()
    expected = student.backbone.tokens([noise(32)], torch.arange(2))[0]
    torch.testing.assert_close(outrigger.load(write_run(tmp_path, student))(noise(32)), expected)


def class_token(vit, pixels):
    return vit.fc_norm(vit.forward_features(pixels)[:, 0])


def timms_pooling(vit, pixels):
    return vit.forward_head(vit.forward_features(pixels), pre_logits=True)


@pytest.mark.parametrize(
    ("arch", "more", "pretrained", "pooling"),
    [
        ("vit_small_patch16_dinov3", {}, False, class_token),
        ("vit_small_patch16_dinov3", {}, True, class_token),
        ("vit_small_patch16_dinov3", {"num_classes": 3}, True, timms_pooling),
        ("vit_small_patch16_rope_224", {"global_pool": "avg"}, True, timms_pooling),
        ("eva02_tiny_patch14_336", {"patch_size": 16}, False, class_token),
        ("eva02_tiny_patch14_336", {"patch_size": 16}, True, timms_pooling),
        ("deit_tiny_distilled_patch16_224", {}, False, timms_pooling),
    ],
)
@torch.no_grad()
def test_dinov2_trains_what_is_scored_and_exported(tmp_path, arch, more, pretrained, pooling):
    """The class token, unless the weights were fitted to another pooling."""
    pixels, loaded = noise(32), []
    if pretrained:
        write_timm_folder(source := tmp_path / "source", arch, **TINY | more)
        student = started(pretrained=str(source)).student.eval()
        original, loaded = in_timm(source, dynamic_img_size=True), [outrigger.load(source)]
    else:
        student = trained(built(arch=arch, model_args=TINY | more).student)
        original = timm.create_model(arch, num_classes=0, img_size=32, **TINY | more).eval()
        original.load_state_dict(student.encoder.state_dict())
    run, expected = write_run(tmp_path / "run", student), pooling(original, pixels)
    torch.testing.assert_close(student.backbone.tokens([pixels], torch.arange(2))[0], expected)
    torch.testing.assert_close(student.backbone.pooled([pixels]), expected)
    for module in (outrigger.load(run), in_timm(outrigger.export(run, tmp_path / "out")), *loaded):
        torch.testing.assert_close(module(pixels), expected)


@torch.no_grad()
def test_a_paused_distillation_keeps_reading_its_teacher_as_it_began(tmp_path):
    """In version 1, DINOv3 gives its patch average and a bare file has ImageNet's mean."""
    original = write_timm_folder(tmp_path / "dinov3", "vit_small_patch16_dinov3", **TINY)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "bare.pth")
    given = {
        "data": "x",
        "output_dir": "x",
        "method": "distill",
        "arch": "test_resnet",
        "cropsize": 32,
    }

    def method(identity, **values):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        write_run(folder, moco_networks()[0], identity=identity)
        settings = with_implied_arch(resolve(given | values), find_checkpoint(folder))
        return METHODS["distill"].build(settings)

    for identity, pooling, mean in (
        ({}, timms_pooling, 0.485),
        ({"teacher_version": 2}, class_token, 0.5),
    ):
        teacher = method(identity, distill=str(tmp_path / "dinov3")).teacher
        torch.testing.assert_close(teacher.encoder(noise(32)), pooling(original, noise(32)))
        bare = method(identity, distill=str(tmp_path / "bare.pth"), teacher_arch="test_resnet")
        assert bare.teacher.spec.mean[0] == mean
        assert bare.identity["teacher_version"] == identity.get("teacher_version", 1)
