import json
import resource
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import outrigger
from outrigger.cli.main import main
from outrigger.export import onnx_format, writer
from outrigger.export.writer import export
from outrigger.models.encoders import build_encoder
from outrigger.models.network import Network
from outrigger.models.pretrained.loading import load_model
from outrigger.models.pretrained.sources import EXPORT_VERSION
from outrigger_data.errors import UserError
from support.small_runs import register_models
from support.weight_samples import (
    as_moco_v3,
    assert_same_weights,
    card_code,
    moco_networks,
    noise,
    trained,
    write_run,
    write_timm_folder,
)


def run_of(folder, arch, size=32, **options):
    encoder = build_encoder(arch, size, **options)
    write_run(folder / "run", trained(Network(encoder)))
    return folder / "run", encoder.module


def in_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize(
    ("arch", "size", "options"),
    [
        ("resnet18", 64, {"output_stride": 8}),
        ("torchvision:resnet18", 32, {}),
        ("vit_small", 48, {}),
        ("swin_tiny", 96, {}),
        ("test_vit", 32, {"extra_sizes": [96]}),
        ("efficientnet_b0", 32, {"style": "seed"}),
        ("mobilenetv3_large", 32, {"style": "seed"}),
    ],
)
def test_plain_timm_gives_our_features(tmp_path, arch, size, options):
    run, module = run_of(tmp_path, arch, size, **options)
    exported = in_timm(export(run, tmp_path / "out"))
    assert exported.num_classes == 0
    assert timm.data.resolve_model_data_config(exported)["input_size"] == (3, size, size)
    with torch.no_grad():
        torch.testing.assert_close(exported(noise(size)), module(noise(size)))


def test_a_vits_export_takes_other_sizes_and_a_dilated_resnets_loads_undilated(tmp_path):
    vit = in_timm(export(run_of(tmp_path / "vit", "test_vit")[0], tmp_path / "a"))
    assert vit.forward_features(torch.zeros(1, 3, 48, 80)).shape == (1, 1 + 3 * 5, 64)
    out = export(run_of(tmp_path, "resnet18", output_stride=8)[0], tmp_path / "b")
    for options, side in (({}, 8), ({"output_stride": 32}, 2)):
        model = timm.create_model(f"local-dir:{out}", pretrained=True, **options)
        assert model.eval().forward_features(noise(64)).shape[2] == side


@pytest.mark.parametrize(("arch", "size"), [("test_vit", 32), ("torchvision:resnet18", 32)])
def test_transformers_loads_any_of_timms_models_with_its_normalisation(tmp_path, arch, size):
    run, module = run_of(tmp_path, arch, size)
    out = export(run, tmp_path / "out", format="transformers")
    exec(card_code(out), scope := {})
    pixels = scope["processor"](Image.new("RGB", (50, 40), "white"))["pixel_values"]
    assert pixels[0, :, 0, 0].tolist() == pytest.approx([2.2489, 2.4286, 2.64], abs=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(scope["model"](pixels).pooler_output, module(pixels))
        assert scope["model"](noise(2 * size)).pooler_output.shape[1] == module(pixels).shape[1]
    assert_same_weights(load_model(str(out)).module, module)


@pytest.mark.parametrize(
    ("arch", "size", "cells", "takes_others"),
    [("test_resnet", 64, 2, True), ("test_vit", 32, 2, True), ("small_swin", 32, 4, False)],
)
def test_onnxruntime_gives_our_features_at_any_batch(tmp_path, arch, size, cells, takes_others):
    register_models()
    run, _ = run_of(tmp_path, arch, size)
    out = tmp_path / "m.onnx"
    assert main(["export", run, out, "--feature-maps"]) == 0
    session, encoder = onnxruntime.InferenceSession(out), outrigger.load(run)
    for shape in [(5, 3, size, size), *[(1, 3, 96, 32)] * takes_others]:
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        features, cells_found = session.run(None, {"pixel_values": pixels.numpy()})
        torch.testing.assert_close(torch.tensor(features), encoder(pixels), atol=1e-4, rtol=1e-4)
        assert cells_found.shape[2:] == (shape[2] * cells // size, shape[3] * cells // size)
    inputs = json.loads(session.get_modelmeta().custom_metadata_map["pretrained_cfg"])
    assert inputs["mean"] == list(encoder.pretrained_cfg["mean"])
    assert str(Path(timm.__file__).parent).encode() not in out.read_bytes()


def test_an_export_is_the_encoder_of_a_u_net_in_segmentation_models_pytorch(tmp_path):
    import segmentation_models_pytorch as smp

    run, module = run_of(tmp_path, "resnet18", output_stride=16)
    name = f"local-dir:{export(run, tmp_path / 'out')}"
    encoder = smp.Unet("tu-resnet18", encoder_weights=None).encoder.model
    encoder.load_state_dict(timm.create_model(name, True, features_only=True).state_dict())
    assert_same_weights(encoder, module)


def test_a_weight_file_is_the_backbone_of_torchvisions_deeplab(tmp_path):
    from torchvision.models.segmentation import deeplabv3_resnet50

    run, module = run_of(tmp_path, "resnet50", output_stride=16)
    backbone = deeplabv3_resnet50(weights_backbone=None).backbone
    backbone.load_state_dict(torch.load(export(run, tmp_path / "out.pth")))
    assert_same_weights(backbone, module)


def test_an_export_whose_output_differs_is_not_kept(tmp_path, monkeypatch):
    run, _ = run_of(tmp_path, "test_resnet")
    monkeypatch.setattr(onnx_format, "_save", lambda *a: a[3].write_bytes(b"x"))
    monkeypatch.setattr(writer, "agree", lambda *_: False)
    for format in ("onnx", "transformers", "timm"):
        with pytest.raises(UserError, match="nothing was written"):
            export(run, tmp_path / "out", format=format)
    monkeypatch.setattr("outrigger_data.extras.find_spec", lambda name: None)
    with pytest.raises(UserError, match="`pip install onnx onnxscript onnxruntime`"):
        export(run, tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == [run]


def test_an_export_keeps_its_normalisation_and_is_a_model_itself(tmp_path):
    write_timm_folder(tmp_path / "source", "test_resnet", mean=0.5, std=0.25)
    out = export(tmp_path / "source", tmp_path / "out", output_stride=16, cropsize=48)
    inputs = timm.data.resolve_model_data_config(in_timm(out))
    assert (list(inputs["mean"]), list(inputs["std"])) == ([0.5] * 3, [0.25] * 3)
    for source in (out, out / "model.safetensors"):
        spec = load_model(str(source)).spec
        assert (spec.mean, spec.cropsize, spec.output_stride) == ((0.5,) * 3, 48, 16)


@pytest.mark.parametrize(
    ("arch", "options"),
    [("resnet50", {"output_stride": 16}), ("mnasnet0_5", {}), ("squeezenet1_1", {})],
)
def test_the_cards_code_loads_a_torchvision_export(tmp_path, arch, options):
    run, module = run_of(tmp_path, arch, 64, **options)
    out = export(run, tmp_path / "out", format="torchvision")
    exec(card_code(out), scope := {})
    with torch.no_grad():
        torch.testing.assert_close(scope["model"](noise(64)), module(noise(64)))
    assert_same_weights(load_model(str(out)).module, module)


def test_an_original_checkpoint_exports_its_student_or_its_teacher(tmp_path):
    student, teacher = moco_networks("resnet18")
    torch.save({"state_dict": as_moco_v3(student, teacher)}, source := tmp_path / "moco.pth.tar")
    assert main(["export", str(source), str(tmp_path / "teacher"), "--teacher"]) == 0
    assert_same_weights(in_timm(tmp_path / "teacher"), teacher.encoder)
    assert main(["export", str(source), str(tmp_path / "r18.pth")]) == 0
    model = torchvision.models.resnet18()
    model.fc = nn.Identity()
    model.load_state_dict(torch.load(tmp_path / "r18.pth"))
    assert_same_weights(model, student.encoder)


def test_the_card_has_the_recipe_without_credentials_or_data_paths(tmp_path):
    settings = {
        "moco_t": 0.2,
        "pretrained": "https://me:s3cret@host/s3cret/w.pth?s3cret",
        "data": ["pipe:s3cret"],
    }
    out = export(write_run(tmp_path / "run", *moco_networks(), **settings), tmp_path / "out")
    card = (out / "README.md").read_text()
    assert "moco_t: 0.2" in card and "https://host/" in card and "step 7" in card
    assert "s3cret" not in card + (out / "config.json").read_text()


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("/home/me/w.pth", "w.pth"),
        ("local-dir:../me/exports/a/", "a"),
        ("hf-hub:timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"),
        ("google/vit-base-patch16-224", "google/vit-base-patch16-224"),
    ],
)
def test_the_recipe_has_no_local_folders_and_nothing_about_the_job(tmp_path, source, shown):
    job = {"stop_after": 7, "time_limit": 60, "workers": 2, "print_freq": 1, "keep": 3}
    recipe = {"method": "seed", "arch": "test_resnet", "batch_size": 8, "grad_accum": 2}
    run = write_run(tmp_path, *moco_networks(), pretrained=source, distill=source, **job, **recipe)
    out = export(run, tmp_path / "out")
    stored = json.loads((out / "config.json").read_text())["outrigger"]["provenance"]["settings"]
    assert stored == recipe | {"pretrained": shown, "distill": shown}
    assert f"distill: {shown}\n" in (out / "README.md").read_text()


def test_the_only_file_overwritten_is_a_bare_state_dict_other_than_the_model(tmp_path, monkeypatch):
    run, module = run_of(tmp_path, "resnet18")
    out, state = tmp_path / "x.pth", {"conv1.weight": torch.ones(1)}
    for precious in ({"state_dict": state}, state | {"epoch": 3}, {"encoder_q.w": torch.ones(1)}):
        torch.save(precious, out)
        with pytest.raises(UserError, match="holds more than an export"):
            export(run, out, format="torchvision", overwrite=True)
    torch.save(state, out)
    export(run, out, format="torchvision", overwrite=True)
    assert_same_weights(load_model(str(out)).module, module)
    monkeypatch.setenv("HOME", str(tmp_path))
    for model, place in (("~/x.pth", out), (out, "~/x.pth")):
        with pytest.raises(UserError, match="is the model being exported"):
            export(model, place, format="torchvision", overwrite=True)


def test_a_folder_that_exists_is_filled_in_place(tmp_path, monkeypatch):
    run, module = run_of(tmp_path, "resnet18")
    (tmp_path / "mount" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mount")
    export(run, ".")
    export(run, ".", format="torchvision", overwrite=True)
    names = {path.name for path in Path().iterdir()}
    assert names == {"lost+found", "model.pth", "config.json", "README.md"}
    assert_same_weights(load_model(".").module, module)


def test_a_dilated_resnet18_goes_to_torchvision_at_stride_32(tmp_path):
    run, module = run_of(tmp_path, "resnet18", output_stride=16)
    with pytest.raises(UserError, match="--output-stride 32"):
        export(run, tmp_path / "x.pth", format="torchvision")
    out = export(run, tmp_path / "x.pth", format="torchvision", output_stride=32)
    assert_same_weights(load_model(str(out)).module, module)


def test_nothing_is_overwritten_unasked_and_never_anything_but_an_export(tmp_path):
    student, teacher = moco_networks()
    run = write_run(tmp_path / "run", student, teacher)
    out = export(run, tmp_path / "out")
    with pytest.raises(UserError, match="--overwrite"):
        export(run, out, teacher=True)
    assert_same_weights(in_timm(out), student.encoder)
    export(run, out, teacher=True, overwrite=True)
    assert_same_weights(in_timm(out), teacher.encoder)
    (out / "notes.txt").touch()
    for precious in (out, run):
        with pytest.raises(UserError, match=r"choose another place$"):
            export(run, precious, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


@pytest.mark.parametrize(
    ("arch", "flags", "message"),
    [
        ("squeezenet1_1", [], "use --format torchvision"),
        ("test_resnet", ["--format", "torchvision"], "use --format timm"),
        ("resnet18", ["--format", "torchvision", "--output-stride", "16"], "use --format timm"),
        ("test_resnet", ["--teacher"], "no EMA teacher"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(tmp_path, capsys, arch, flags, message):
    run, _ = run_of(tmp_path, arch)
    assert main(["export", str(run), str(tmp_path / "out"), *flags]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [run]


def test_an_export_of_a_later_release_is_refused(tmp_path):
    out = export(run_of(tmp_path, "test_resnet")[0], tmp_path / "out")
    config = json.loads((out / "config.json").read_text())
    config["outrigger"]["version"] = EXPORT_VERSION + 1
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="upgrade Outrigger"):
        load_model(str(out))


@pytest.mark.parametrize("name", ["timm", "x.pth", "transformers", "m.onnx"])
def test_a_disk_without_room_is_named_as_the_cause(tmp_path, capsys, name):
    run, _ = run_of(tmp_path, "resnet18" if name == "x.pth" else "test_resnet")
    flags, limits = (
        ["--format", name] * ("." not in name),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert main(["export", run, tmp_path / name, *flags]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {tmp_path / name}: File too large; make room" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [run]


def test_a_url_is_a_model_but_no_destination(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(timm.create_model("resnet18").state_dict(), file := tmp_path / "w.pth")
    monkeypatch.setattr("outrigger.models.pretrained.sources.download", lambda url: file)
    assert export("https://host/w.pth", "x.pth").is_file()
    with pytest.raises(UserError, match="is a URL"):
        export(file, "s3://bucket/out")
