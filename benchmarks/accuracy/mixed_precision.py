"""How far one mixed-precision update lies from fp32's: ours, and PyTorch's autocast's.

    python -m benchmarks.accuracy.mixed_precision --photos DIR [--encoders resnet vit dinov2 swin]

The update is one step of plain SGD on MoCo v3's loss, so it is the gradient. Two of the encoders
download their weights.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.support.images import choose_photos, loader_of, write_shards
from benchmarks.support.tables import print_header, print_row
from benchmarks.throughput.baseline import Baseline, normalised
from benchmarks.throughput.runs import Run, random_method, remove_dropout
from outrigger.models.pretrained.loading import load_pretrained
from outrigger.runtime.distributed import collectives
from outrigger.runtime.launch import job
from outrigger.runtime.layers.mixed_precision import DTYPES

ENCODERS = {  # the architecture, its weights, and the side of a view
    "resnet": ("resnet18", "resnet18.a1_in1k", 64),
    "vit": ("vit_tiny_patch16_224", None, 64),
    "dinov2": ("vit_small_patch14_dinov2", "facebook/dinov2-small", 56),
    "swin": ("swin_tiny", None, 64),
}


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def updates(name: str, precision: str, seed: int, options: argparse.Namespace) -> list[Tensor]:
    """Return the change of the encoder's parameters: ours, and the baseline's."""
    arch, weights, cropsize = ENCODERS[name]
    values = {"arch": arch, "cropsize": cropsize, "batch_size": options.batch_size}
    values |= {"optimizer": "sgd", "lr": 16, "weight_decay": 0, "moco_t": 0.2, "moco_mlp_dim": 512}
    values |= {"data": options.folder / "shards", "output_dir": options.folder, "compile": False}
    method = random_method("mocov3", seed, precision=precision, **values)
    if weights:
        load_pretrained(weights, arch, method.student, method.teacher)
    trained = {n: p for n, p in method.student.encoder.named_parameters() if p.requires_grad}
    remove_dropout(method)
    before = flat(trained.values())
    with Run(method) as run:
        baseline = Baseline(method, DTYPES[precision], collectives.device(), compiles=False)
        baseline.scaler = torch.amp.GradScaler(enabled=False)
        run.start()
        loader = loader_of(values["data"], method.views(method.settings), run.placement.layout, 0)
        with loader.batches(range(seed, seed + 1), 0, collectives.device()) as batches:
            batch = next(batches)
        run.train(repeat(batch), 1)
        if precision != "fp32":
            baseline.train(repeat(normalised(batch.views, method.student.spec)), 1)
        ours = run.trainer.engine.collect([f"encoder.{name}" for name in trained], None, 0)
    theirs = baseline.model.student[0]
    return [flat(ours.values()) - before, flat(map(theirs.get_parameter, trained)) - before]


def measure(options: argparse.Namespace) -> None:
    photos = choose_photos(options.photos, options.folder)
    write_shards(photos, options.folder / "shards", 1, options.batch_size)
    print_header("Distance of bf16's update from fp32's", "Outrigger", "Autocast")
    for name in options.encoders:
        errors = []
        for seed in range(options.seeds):
            exact = updates(name, "fp32", seed, options)[0]
            both = updates(name, "bf16", seed, options)
            errors.append([((update - exact).norm() / exact.norm()).item() for update in both])
        ours, autocast = map(statistics.mean, zip(*errors, strict=True))
        arch, weights, cropsize = ENCODERS[name]
        print_row(f"{weights or arch}, {cropsize} px", f"{ours:.1%}", f"{autocast:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        arguments.folder = Path(name)
        job.run_alone(lambda: measure(arguments))
