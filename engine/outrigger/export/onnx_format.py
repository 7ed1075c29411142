"""An export for ONNX Runtime and its like: images in, and features or a task's logits out.

Photos go in normalised. A model with a pixel format takes the measured values themselves.
"""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.export.raw_input import RawInput, measured_format
from outrigger.export.task_model import TaskModel
from outrigger.models.backbone import Backbone
from outrigger.models.encoders import REFUSALS, Encoder, agree, noise, patch_side
from outrigger_data.images.pixel_format import PixelFormat

FILE = "model.onnx"
INPUT, RANGES, OUTPUTS = "pixel_values", "ranges", ("features", "feature_map")
LOGITS = "logits"
LARGEST_FILE = (2 << 30) - (64 << 20)
"""Protocol Buffers end at 2 GiB. Past this, the weights lie in a second file."""
_METADATA = ("pretrained_cfg", "label_names", "outrigger")


class _WithMap(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder, self.backbone = encoder.module, Backbone(encoder.module)
        self.backbone.map_width(encoder.spec)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled, cells = self.backbone.pooled_and_map(pixels)
        return pooled, cells.permute(0, 3, 1, 2)


def output_names(maps: bool, has_head: bool) -> tuple[str, ...]:
    return (LOGITS,) if has_head else OUTPUTS[: 1 + maps]


def write(
    encoder: Encoder, model: TaskModel | None, config: dict[str, Any], file: Path, maps: bool
) -> bool:
    """Return whether it takes other sizes too. Raises `ValueError` if its outputs are wrong."""
    module: nn.Module = _WithMap(encoder).eval() if maps else model or encoder.module
    example: Callable[[int, int], Tensor] = partial(noise, encoder.spec.channels)
    if format := measured_format(encoder.spec):
        module = raw = RawInput(module, encoder.spec, format).eval()
        example = raw.example
    save = partial(_save, module, output_names(maps, bool(model)), config, file)
    side, step = encoder.spec.cropsize, patch_side(encoder.module)
    width = config["pretrained_cfg"]["input_size"][2]
    own = example(max(side, width), 3)[:, :, :side, :width]
    other = example(side + max(32, 2 * step), 1)[:, :, :side]
    with suppress(*REFUSALS), _quietly():
        # Swin's windows follow from the size, and would take minutes to fail.
        if not any(hasattr(layer, "window_size") for layer in module.modules()):
            module(other)
            save(example(side + 2 * step, 2)[:, :, : side + step], True)
            if _gives_the_same(module, file, own, other):
                return True
    with _quietly():
        save(own[:2], False)
    if not _gives_the_same(module, file, own):
        raise ValueError("onnxruntime gives other outputs")
    return False


def _save(
    module: nn.Module, outputs: tuple, config: dict, file: Path, example: Tensor, any_size: bool
) -> None:
    from onnxscript import ir

    takes_ranges = isinstance(module, RawInput) and not module.format.range
    inputs: dict[str, Any] = {INPUT: example} | ({RANGES: module.ranges} if takes_ranges else {})
    axes = {0: "batch"} | ({2: "height", 3: "width"} if any_size else {})
    program: Any = torch.onnx.export(
        module,
        tuple(one.clone() for one in inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(axes, None)[: len(inputs)],
        dynamo=True,
        verbose=False,
    )
    if takes_ranges:  # an input that is also an initializer may be left out
        given = program.model.graph.inputs[1]
        given.const_value = ir.tensor(inputs[RANGES].numpy(), name=RANGES)
        program.model.graph.register_initializer(given)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {key: json.dumps(config[key]) for key in _METADATA if key in config}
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


def code(
    name: str, names: tuple[str, ...], any_size: bool, format: PixelFormat | None
) -> list[str]:
    given, notes = "normalised_float32_nchw", []
    if format:
        given = "raw_float32_nchw"
        notes = [
            f"# Feed the measured values, (batch, {format.measured}, height, width), unscaled.",
            "# Set any fill value that only the file declares to NaN. The graph picks the bands,",
            "# scales, clips and normalises. It does not resize or crop.",
        ]
    if format and not format.range:
        notes += [
            "# It scales each image by its own percentiles. For slices of a volume, or crops of an",
            f'# image, also feed "{RANGES}": those of the whole, float32 ({len(format.bands)}, 2).',
        ]
    outputs = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
    return [
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({json.dumps(f'THIS_FOLDER/{name}')})",
        f'# {outputs} = session.run(None, {{"{INPUT}": {given}}})',
        *notes,
        f"# The batch{', the height and the width are' if any_size else ' is'} dynamic.",
    ]
