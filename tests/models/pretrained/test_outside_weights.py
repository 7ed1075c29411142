import argparse
import base64
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from outrigger.methods.semcl.settings import default_pretrained
from outrigger.models.encoders import build_encoder
from outrigger.models.heads import batch_norm_mlp
from outrigger.models.network import Network
from outrigger.models.pretrained.loading import load_model, load_pretrained
from outrigger.models.pretrained.weight_files import download
from outrigger_data.errors import UserError
from support.weight_samples import (
    as_moco_v3,
    assert_same_weights,
    moco_networks,
    noise,
    probe_images,
    published,
    reference_error,
    reference_values,
    trained,
    write_run,
    write_timm_folder,
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "arch", "stride"),
    [("semcl_resnet50_os16", "resnet50", 16), ("swin_tiny_22k", "swin_tiny", None)],
)
def test_a_published_layout_is_recognised_and_gives_its_authors_output(
    tmp_path, name, arch, stride
):
    with published(name, tmp_path) as path:
        encoder = load_model(path, output_stride=stride)
    assert encoder.spec.arch == arch
    assert reference_error(name, encoder.module(probe_images())) < 1e-4


@pytest.mark.parametrize(
    ("name", "arch", "head"),
    [("mocov3_resnet50", "resnet50", "fc"), ("semcl_swin_tiny", "swin_tiny", "head")],
)
def test_a_published_training_checkpoint_brings_its_heads_and_teacher(tmp_path, name, arch, head):
    def network(has_predictor):
        encoder = build_encoder(arch, 224)
        projector = batch_norm_mlp(2 + encoder.transformer, encoder.width, 4096, 256, True)
        predictor = (
            batch_norm_mlp(2, 256, 4096, 256, encoder.transformer) if has_predictor else None
        )
        return Network(encoder, projector, predictor).eval()

    student, teacher = network(True), network(False)
    with published(name, tmp_path) as path:
        line = load_pretrained(path, arch, student, teacher)
    assert line.startswith("loaded encoder, projector, predictor, teacher from")
    assert reference_error(name, student.encoder(probe_images())) < 1e-4
    for tensor, key in [
        (student.projector[1].running_var, f"base_encoder.{head}.1.running_var"),
        (student.predictor[3].weight, "predictor.3.weight"),
        (teacher.projector[1].bias, f"momentum_encoder.{head}.1.bias"),
    ]:
        assert torch.equal(tensor, reference_values(f"module.{key}", tensor.shape))


def test_a_run_restores_student_heads_and_teacher(tmp_path):
    saved, new = moco_networks(), moco_networks(seed=5)
    random_state = torch.get_rng_state()
    load_pretrained(str(write_run(tmp_path, *saved)), "test_resnet", *new)
    assert_same_weights(new[0], saved[0])
    assert_same_weights(new[1], saved[1])
    assert_same_weights(load_model(str(tmp_path), teacher=True).module, saved[1].encoder)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_heads_of_another_size_stay_fresh_and_the_log_says_so(tmp_path):
    saved = moco_networks(dim=4)
    student, teacher = moco_networks(seed=5)
    line = load_pretrained(str(write_run(tmp_path, *saved)), "test_resnet", student, teacher)
    assert "left fresh: projector (does not fit), predictor (does not fit)" in line
    assert_same_weights(student.projector, moco_networks(seed=5)[0].projector)
    assert_same_weights(teacher.projector, student.projector)
    assert_same_weights(teacher.encoder, saved[1].encoder)


def test_timm_weights_bring_their_normalisation_and_start_the_teacher(tmp_path):
    original = write_timm_folder(tmp_path, "test_resnet", mean=0.5, std=0.25)
    student, teacher = moco_networks(seed=5)
    line = load_pretrained(f"local-dir:{tmp_path}", "test_resnet", student, teacher)
    assert "copy of the student" in line and "(0.25, 0.25, 0.25)" in line
    assert student.spec.mean == teacher.spec.mean == (0.5, 0.5, 0.5)
    view = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    pixels = (view.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    features = original.forward_head(original.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(
        teacher.embed(view), nn.functional.normalize(student.projector(features))
    )


@pytest.mark.parametrize(
    ("arch", "arguments"),
    [("test_vit", {}), ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": [2] * 4})],
)
def test_positions_follow_the_crop_size_as_timm_resamples_them(tmp_path, arch, arguments):
    write_timm_folder(tmp_path, arch, **arguments)
    expected = timm.create_model(
        f"local-dir:{tmp_path}", pretrained=True, img_size=64, num_classes=0
    )
    module = load_model(str(tmp_path), cropsize=64).module
    torch.testing.assert_close(module(noise(64)), expected.eval()(noise(64)))


def test_the_same_keys_with_other_heads_are_refused(tmp_path):
    write_timm_folder(tmp_path, "test_vit", num_heads=4)
    with pytest.raises(UserError, match="same keys but computes other features"):
        load_pretrained(str(tmp_path), "test_vit", *moco_networks("test_vit"))
    assert load_model(str(tmp_path)).module.blocks[0].attn.num_heads == 4


@pytest.mark.parametrize(
    ("theirs", "ours", "advice"),
    [("moco", "seed", "-a tf_efficientnet_b0"), ("seed", "moco", "--method seed")],
)
def test_weights_of_another_batchnorm_epsilon_are_refused(tmp_path, theirs, ours, advice):
    source, student = (
        Network(build_encoder("efficientnet_b0", 32, style=style)) for style in (theirs, ours)
    )
    run = str(write_run(tmp_path, source))
    with pytest.raises(UserError, match=f"BatchNorm epsilon.*{advice}"):
        load_pretrained(run, "efficientnet_b0", student, None)
    load_pretrained(run, "efficientnet_b0", source, None)


def test_other_encoders_start_from_any_methods_run(tmp_path):
    source, student = moco_networks()[0], moco_networks(seed=5, style="seed")[0]
    load_pretrained(str(write_run(tmp_path, source)), "test_resnet", student, None)
    assert_same_weights(student, source)


def test_only_fixed_positions_make_a_file_the_papers_vit_small(tmp_path):
    state = trained(build_encoder("vit_small", 32).module).state_dict()
    torch.save(state, tmp_path / "paper.pth")
    torch.save(state | {"pos_embed": torch.randn(1, 5, 384)}, tmp_path / "usual.pth")
    assert load_model(str(tmp_path / "paper.pth")).module.blocks[0].attn.num_heads == 12
    with pytest.raises(UserError, match=r"use -a vit_small$"):
        load_model(str(tmp_path / "paper.pth"), arch="vit_small_patch16_224")
    with pytest.raises(UserError, match="with 6, is vit_small_patch16_224"):
        load_model(str(tmp_path / "usual.pth"), arch="vit_small")
    with pytest.raises(UserError, match="timm has no weights for vit_small"):
        load_pretrained("timm", "vit_small", *moco_networks())


def test_a_torchvision_classifier_loads_from_safetensors_of_any_name(tmp_path):
    model = trained(torchvision.models.resnet18())
    save_file(model.state_dict(), tmp_path / "weights")
    model.fc = nn.Identity()
    torch.testing.assert_close(
        load_model(str(tmp_path / "weights")).module(noise(32)), model(noise(32))
    )


def test_a_namespace_beside_the_weights_loads_and_gives_the_output_stride(tmp_path):
    stored = {
        "model": as_moco_v3(*moco_networks("resnet18")),
        "args": argparse.Namespace(output_stride=16, output=Path("runs")),
        "best": np.float64(0.5),
    }
    torch.save(stored, tmp_path / "semcl.pth")
    module = load_model(str(tmp_path / "semcl.pth")).module
    assert module.forward_features(noise(64)).shape[-1] == 4


def test_of_seeds_own_students_only_resnets_load(tmp_path):
    for arch in ("resnet18", "mobilenetv3_large"):
        student = trained(build_encoder(arch, 32).module)
        state = student.state_dict(prefix="module.student.")
        state |= nn.Linear(4, 4).state_dict(prefix="module.student.fc.0.")
        state |= {"module.teacher.conv1.weight": torch.ones(1), "module.queue": torch.ones(1)}
        torch.save({"state_dict": state}, tmp_path / arch)
        if arch == "resnet18":
            assert_same_weights(load_model(str(tmp_path / arch)).module, student)
    with pytest.raises(UserError, match="not a ResNet"):
        load_model(str(tmp_path / "mobilenetv3_large"), arch="mobilenetv3_large")


def test_a_file_that_does_not_fit_lists_its_keys(tmp_path):
    state = build_encoder("test_resnet", 32).module.state_dict()
    del state["bn1.bias"]
    state |= {"extra.weight": torch.ones(1), "bn1.weight": torch.ones(3)}
    state["bn1.running_var"][0] = torch.nan
    torch.save(state, tmp_path / "odd.pth")
    with pytest.raises(UserError) as caught:
        load_pretrained(str(tmp_path / "odd.pth"), "test_resnet", *moco_networks())
    for said in (
        "missing: bn1.bias",
        "unexpected: extra.weight",
        "bn1.weight is (3,)",
        "not finite: bn1.running_var",
    ):
        assert said in str(caught.value)
    with pytest.raises(UserError, match="do not show its architecture"):
        load_model(str(tmp_path / "odd.pth"))


def test_a_timm_folder_that_lacks_a_tensor_is_refused(tmp_path):
    state = write_timm_folder(tmp_path, "test_resnet").state_dict()
    del state["bn1.bias"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"bn1\.bias"):
        load_model(str(tmp_path))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_a_files_code_is_never_run(tmp_path):
    torch.save({"model": {}, "hook": MakesAFolder(tmp_path / "ran")}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="would run its code"):
        load_model(str(tmp_path / "code.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{folder}/[gone].pth", r"\[gone\].pth does not exist"),
        ("{folder}/empty.pth", "is incomplete"),
        ("{folder}/list.pth", "has no tensors"),
        ("{folder}", "not a run, a checkpoint or an export"),
        ("resnet5O", "did you mean"),
        ("", "empty"),
        ("facebook/dinov2-giant", "does not exist on this machine, and the hub does not give"),
        ("hf-hub:facebook/dinov2-with-registers-base", "^the hub does not give"),
    ],
)
def test_a_wrong_source_is_named(tmp_path, source, message):
    (tmp_path / "empty.pth").touch()
    torch.save([1, 2], tmp_path / "list.pth")
    with pytest.raises(UserError, match=message):
        load_model(source.format(folder=tmp_path))


def test_semcls_default_weights_are_ones_that_timm_lists():
    for arch in ("resnet101", "swin_tiny", "swin_small", "swin_base", "swin_large"):
        assert default_pretrained(arch) in timm.list_pretrained(f"{arch}*")
    assert default_pretrained("resnet50").endswith("r-50-1000ep.pth.tar")
    assert default_pretrained("resnet18") is None
    for arch in ("resnet50", "resnet101"):
        assert default_pretrained(f"torchvision:{arch}") == default_pretrained(arch)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves one checkpoint to `me:s3cret`; `/cut` breaks off, and `/login` is a web page."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stream = io.BytesIO()
    torch.save({"state_dict": as_moco_v3(*moco_networks())}, stream)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path)
            if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:s3cret').decode()}":
                self.send_error(401)
                return
            time.sleep(0.1)  # so that every caller arrives during the download
            body = b"<html>" if self.path.startswith("/login") else stream.getvalue()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:100] if self.path.startswith("/cut") else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests = []
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


def test_ranks_share_one_download_and_its_credentials_stay_unprinted(server):
    url = f"http://me:s3cret@127.0.0.1:{server.server_port}/moco.pth?token=s3cret"
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(download, [url] * 4))
    student, teacher = moco_networks(seed=5)
    line = load_pretrained(url, "test_resnet", student, teacher)
    assert server.requests == ["/moco.pth?token=s3cret"]
    assert "s3cret" not in line + path.name
    assert_same_weights(student, moco_networks()[0])
    assert_same_weights(teacher, moco_networks()[1])


@pytest.mark.parametrize(
    ("user", "path", "reason"),
    [
        ("you", "moco", "401"),
        ("me", "cut", "bytes early"),
        ("me", "login", "not a PyTorch"),
        ("me", "a b", "InvalidURL"),
    ],
)
def test_a_failed_download_leaves_nothing_and_names_the_way_out(
    server, tmp_path, user, path, reason
):
    url = f"http://{user}:s3cret@127.0.0.1:{server.server_port}/{path}?token=s3cret"
    with pytest.raises(UserError, match=f"{reason}.*--pretrained none") as caught:
        load_pretrained(url, "test_resnet", *moco_networks())
    assert "s3cret" not in str(caught.value)
    assert {file.suffix for file in (tmp_path / "hub" / "checkpoints").iterdir()} == {".lock"}
