"""An export for ONNX Runtime and its like: normalised images in, features out."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.models.backbone import Backbone
from outrigger.models.encoders import REFUSALS, Encoder, agree, noise, patch_side

FILE = "model.onnx"
INPUT, OUTPUTS = "pixel_values", ("features", "feature_map")
LARGEST_FILE = (2 << 30) - (64 << 20)
"""Protocol Buffers end at 2 GiB. Past this, the weights lie in a second file."""


class _WithMap(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.backbone = encoder.module, Backbone(encoder.module)
        self.backbone.map_width(encoder.spec)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled, cells = self.backbone.pooled_and_map(pixels)
        return pooled, cells.permute(0, 3, 1, 2)


def write(encoder: Encoder, config: dict[str, Any], file: Path, maps: bool) -> bool:
    """Return whether it takes other sizes too. Raises `ValueError` if its outputs are wrong."""
    module = _WithMap(encoder).eval() if maps else encoder.module
    side, step = encoder.spec.cropsize, patch_side(encoder.module)
    own, other = noise(3, side, 3), noise(3, side + max(32, 2 * step), 1)[:, :, :side]
    with suppress(*REFUSALS), _quietly():
        # Swin's windows follow from the size, and would take minutes to fail.
        if not any(hasattr(layer, "window_size") for layer in module.modules()):
            module(other)
            _save(module, noise(3, side + 2 * step, 2)[:, :, : side + step], True, config, file)
            if _gives_the_same(module, file, own, other):
                return True
    with _quietly():
        _save(module, noise(3, side, 2), False, config, file)
    if not _gives_the_same(module, file, own):
        raise ValueError("onnxruntime gives other features")
    return False


def _save(module: nn.Module, example: Tensor, any_size: bool, config: dict, file: Path) -> None:
    axes = {0: "batch"} | ({2: "height", 3: "width"} if any_size else {})
    program: Any = torch.onnx.export(
        module,
        (example,),
        input_names=[INPUT],
        output_names=OUTPUTS[: 1 + isinstance(module, _WithMap)],
        dynamic_shapes=(axes,),
        dynamo=True,
        verbose=False,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {key: json.dumps(config[key]) for key in ("pretrained_cfg", "outrigger")}
    )
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    program.save(file, external_data=size > LARGEST_FILE)


@torch.no_grad()
def _gives_the_same(module: nn.Module, file: Path, *batches: Tensor) -> bool:
    import onnxruntime

    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        outputs = [session.run(None, {INPUT: pixels.numpy()}) for pixels in batches]
    except Exception as error:  # its errors share no other base
        raise ValueError(str(error)) from error
    for pixels, theirs in zip(batches, outputs, strict=True):
        ours = module(pixels)
        pairs = zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True)
        if not all(agree(one, torch.from_numpy(other)) for one, other in pairs):
            return False
    return True


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints its graphs when it fails, and much else when it does not."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)


def code(name: str, maps: bool, any_size: bool) -> list[str]:
    outputs = ", ".join(OUTPUTS) if maps else f"({OUTPUTS[0]},)"
    return [
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({json.dumps(f'THIS_FOLDER/{name}')})",
        f'# {outputs} = session.run(None, {{"{INPUT}": normalised_float32_nchw}})',
        f"# The batch{', the height and the width are' if any_size else ' is'} dynamic.",
    ]
