"""Stand-ins for published checkpoints and for our own, for the tests of `outrigger.models`."""

import contextlib
import functools
import json
import math
import zlib
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file

from outrigger.checkpoint.format import FORMAT, MANIFEST, VERSION, checksum
from outrigger.models.encoders import build_encoder
from outrigger.models.heads import batch_norm_mlp
from outrigger.models.network import Network
from outrigger_data.images.pixel_format import PixelFormat
from support.paths import TESTS

LAYOUTS = TESTS / "reference" / "checkpoint_layouts"


def reference_values(key, shape):
    """The values for which each layout's `output_first_32` was computed."""
    if key.endswith(("num_batches_tracked", "relative_position_index")):
        return torch.zeros(shape, dtype=torch.int64)
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) > 1:
        noise *= math.sqrt(1.5 / math.prod(shape[1:]))
    elif key.endswith("running_var"):
        noise = 1 + 0.2 * np.abs(noise)
    else:
        noise = 1 + 0.1 * noise if key.endswith("weight") else 0.05 * noise
    return torch.from_numpy(noise).float()


def layout(name):
    return json.loads((LAYOUTS / f"{name}.json").read_text())


@contextlib.contextmanager
def published(name, folder):
    """Yield the path of a file with a published layout, and remove it: they are large."""
    described = layout(name)
    tensors = {key: reference_values(key, shape) for key, shape in described["tensors"].items()}
    path = folder / f"{name}.pth.tar"
    torch.save({described["wrapped_in"]: tensors} if described["wrapped_in"] else tensors, path)
    yield str(path)
    path.unlink()


@functools.cache
def probe_images():
    rng = np.random.RandomState(0)
    blocks = rng.standard_normal((2, 3, 4, 4)).repeat(56, axis=2).repeat(56, axis=3)
    return torch.from_numpy(blocks + 0.5 * rng.standard_normal(blocks.shape)).float()


def reference_error(name, outputs):
    expected = torch.tensor(layout(name)["output_first_32"])
    return ((outputs[:, :32] - expected).norm() / expected.norm()).item()


@torch.no_grad()
def trained(module, seed=0):
    """Move every tensor off its initial value, so that no part of a model can go unnoticed."""
    generator = torch.Generator().manual_seed(seed)
    fixed = {name for name, p in module.named_parameters() if not p.requires_grad}
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1 and name not in fixed:
            tensor += 0.1 * torch.rand(tensor.shape, generator=generator)
    return module.eval()


def moco_networks(arch="test_resnet", size=32, dim=8, seed=0, **options):
    """Return a student and a teacher, with different weights."""
    torch.manual_seed(seed)
    networks = []
    for has_predictor in (True, False):
        encoder = build_encoder(arch, size, **options)
        predictor = batch_norm_mlp(2, dim, 16, dim, False) if has_predictor else None
        network = Network(encoder, batch_norm_mlp(2, encoder.width, 16, dim, True), predictor)
        networks.append(trained(network, seed + has_predictor))
    return networks


def write_run(folder, student, teacher=None, step=7, identity=None, **settings):
    path = folder / "checkpoints" / f"step-{step}"
    path.mkdir(parents=True)
    files = {}
    for part, network in (("student", student), ("teacher", teacher)):
        if network is not None:
            file = path / f"{part}.safetensors"
            save_file(network.state_dict(), file)
            files[file.name] = {"part": part, "crc32": checksum(file)}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        "files": files,
        "identity": identity or {},
        "encoder": student.spec.to_dict(),
        "settings": {"method": "mocov3", "arch": student.spec.arch, **settings},
    }
    (path / MANIFEST).write_text(json.dumps(manifest))
    return folder


def as_moco_v3(student, teacher):
    """Return the two networks under the keys of MoCo v3's own checkpoints."""
    head = "head" if hasattr(student.encoder, "patch_embed") else "fc"
    state = {}
    for prefix, network in (("base_encoder", student), ("momentum_encoder", teacher)):
        state |= network.encoder.state_dict(prefix=f"module.{prefix}.")
        state |= network.projector.state_dict(prefix=f"module.{prefix}.{head}.")
    return state | student.predictor.state_dict(prefix="module.predictor.")


def write_timm_folder(folder, arch, mean=0.5, std=0.25, **arguments):
    """Save a classifier as the hub holds timm's models, and return it."""
    import timm
    from timm.models._hub import save_for_hf

    model = trained(timm.create_model(arch, **arguments))
    model.pretrained_cfg.update(mean=(mean,) * 3, std=(std,) * 3)
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return model


def noise(size, batch=2):
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(size))


def assert_same_weights(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def card_code(out):
    code = (out / "README.md").read_text().split("```python")[1].split("```")[0]
    return code.replace("THIS_FOLDER", str(out))


def pixel_format(count=13, rgb=(4, 3, 2), **changes):
    """Each band has a range, a mean and a std of its own."""
    steps = range(count)
    format = PixelFormat(
        count,
        tuple(n + 1 for n in steps),
        "uint16",
        rgb,
        range=tuple((100.0 + n, 3000.0 + 50 * n) for n in steps),
        mean=tuple(0.3 + n / 100 for n in steps),
        std=tuple(0.1 + n / 100 for n in steps),
    )
    return replace(format, **changes)
