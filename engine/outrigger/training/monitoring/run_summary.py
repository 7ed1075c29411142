"""The table that opens a run, and the warnings that go with it."""

import logging

from rich.table import Table

from outrigger.data.dataset import Dataset
from outrigger.data.repeats import Repeat
from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.logs import console
from outrigger.runtime.layers.cpu_layers import is_native
from outrigger.settings.definitions import Settings, crop_in_words
from outrigger.settings.fields import flag
from outrigger.settings.optimizer import OPTIMIZER_DEFAULTS
from outrigger.training.monitoring.encoder_watch import EncoderWatch
from outrigger.training.monitoring.head_monitor import HeadMonitor
from outrigger.training.trainer import Trainer
from outrigger_data.errors import some
from outrigger_data.shards.shard_sets import union

log = logging.getLogger(__name__)

NORMS = {False: "per rank", "host": "within each host", "job": "over all ranks"}
COMPILED = "by block, in a first step that may take minutes; --no-compile starts at once"


def summarise(
    trainer: Trainer, data: Dataset, start: str, watch: EncoderWatch | HeadMonitor
) -> None:
    if collectives.rank() != 0:
        return
    settings, layout, length = trainer.method.settings, trainer.layout, trainer.length
    placement, device = trainer.engine.placement, collectives.device().type
    trained = sum(fragment.shape.numel() for fragment in set(trainer.engine.fragments.values()))
    frozen = [n for n, p in trainer.method.student.named_parameters() if not p.requires_grad]
    rows = {
        "method": settings.method,
        "encoder": f"{settings.arch} at {crop_in_words(settings)}; "
        f"{trained / 1e6:.1f} M parameters to train, with the heads",
        **({"frozen": some(frozen)} if frozen else {}),
        "start": start,
        **({"chosen": _describe_chosen(settings)} if settings.chosen_defaults else {}),
        "data": f"{len(data):,} {data.kind}; shards: {len(data.shard_sizes):,}"
        + f", from {data}" * any(tar.origin for tar in data.tars),
        **({"mix": _describe_mix(data)} if data.repeats or len(data.sets) > 1 else {}),
        **({"pixels": str(pixels)} if (pixels := data.pixels or union(data.sets).scaling) else {}),
        "batch": f"{layout.effective} = {layout.per_rank} a rank × {layout.ranks} "
        f"× {layout.micro_batches} accumulated",
        "length": f"{length.steps:,} steps, {length.steps_per_epoch:,} an epoch",
        "optimizer": _describe_optimizer(settings),
        "DeepSpeed": f"ZeRO-{placement.stage}{' with offload' * placement.offloads}, "
        f"{placement.precision}, BatchNorm {NORMS[settings.sync_bn and settings.sync_bn_scope]}",
        **({"compiled": COMPILED} if placement.compiles else {}),
        **({"its file": "; ".join(placement.notes)} if placement.notes else {}),
        # A missing hostfile is only a warning to the launcher, so say where the job really runs.
        "ranks": ", ".join(f"{len(ranks)} on {host}" for host, ranks in collectives.ranks_by_host())
        + f" ({device}); loader workers a rank: {settings.workers}",
        **watch.describe(),
        "run folder": str(settings.output_dir),
    }
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(name, value)
        log.debug("%s: %s", name, value)
    console.print(table)

    if device == "cpu" and not is_native(placement.dtype):
        log.warning("%s is emulated on this CPU, and slow; fp32 is faster", placement.precision)
    if (size := layout.per_rank * layout.ranks) != settings.batch_size:
        log.warning(
            "%s re-splits the batch: %s micro-batches of %d, not --batch-size %d",
            settings.ds_config,
            "BatchNorm sees" if trainer.method.allows_micro_batch(size) else "the loss compares",
            size,
            settings.batch_size,
        )
    if getattr(settings, "warmup_epochs", 0) >= length.epochs:
        log.warning("the run ends inside its warm-up; lower --warmup-epochs")


def _describe_mix(data: Dataset) -> str:
    sets = [union(part) for part in data.parts] if data.repeats else data.sets
    repeats = data.repeats or [Repeat(len(one.tars), 1) for one in sets]
    counts = [repeat.count(one.samples) for one, repeat in zip(sets, repeats, strict=True)]
    shares = [
        f"{count / sum(counts):.1%} {one.name} ({one.samples:,} × {repeat.times:g})"
        for one, repeat, count in zip(sets, repeats, counts, strict=True)
    ]
    return some(shares, "; ")


def _describe_chosen(settings: Settings) -> str:
    flags = [
        flag(name if value else f"no_{name}")
        if isinstance(value, bool)
        else " ".join(map(str, [flag(name), *(value if isinstance(value, list) else [value])]))
        for name, value in settings.chosen_defaults.items()
        if value is not None
    ]
    why = "to adapt pretrained weights" if settings.starting_weights else "to fit the run"
    return f"{why}: {' '.join(flags)}"


def _describe_optimizer(settings: Settings) -> str:
    line = (
        f"{settings.optimizer}, learning rate {settings.scaled_lr:g}"
        f"{' (scaled by the batch)' * settings.scale_lr}, weight decay {settings.weight_decay:g}"
    )
    defaults = OPTIMIZER_DEFAULTS[settings.optimizer]
    taken = [n for n in settings.defaults_from_optimizer if getattr(settings, n) == defaults[n]]
    flags = ", ".join(f"{flag(name)} {defaults[name]:g}" for name in taken)
    return f"{line}; by {settings.optimizer}'s default: {flags}" if taken else line
