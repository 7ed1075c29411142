"""From a DeepSpeed file and the settings to the config that DeepSpeed is given.

The settings own the mathematics and the file owns the placement. A file's optimizer is only a
default, and its scheduler is ignored. Its batch, clipping and precision must say "auto" or agree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from outrigger.data.batch_layout import BatchLayout
from outrigger.runtime.zero.config.file_defaults import notes_on
from outrigger.runtime.zero.config.reading import ConfigRefused, at, read_config, without_auto
from outrigger.runtime.zero.config.restrictions import wrong_keys
from outrigger.settings.definitions import Settings

if TYPE_CHECKING:  # a file is checked before torch is imported
    import torch

# For "auto", DeepSpeed's defaults would hold gigabytes, and gather a whole encoder at once.
_SIZED_FOR_ENCODERS = (
    "reduce_bucket_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
)


@dataclass(frozen=True)
class Placement:
    config: dict[str, Any]
    layout: BatchLayout
    precision: str
    compiles: bool = False
    notes: list[str] = field(default_factory=list, compare=False)
    """What was taken from the file besides the placement, and what was overridden."""
    other_precisions: tuple[str, ...] = field(default=(), compare=False)
    """Those that may replace `precision`, where neither a flag nor the file chose it."""

    @property
    def dtype(self) -> "torch.dtype":
        from outrigger.runtime.layers.mixed_precision import DTYPES

        return DTYPES[self.precision]

    @property
    def stage(self) -> int:
        return int(at(self.config, "zero_optimization.stage") or 0)

    @property
    def offloads(self) -> bool:
        return at(self.config, "zero_optimization.offload_optimizer.device") == "cpu"

    @property
    def accumulates_half(self) -> bool:
        """Whether there are gradients in fp16 or bf16 to accumulate, which needs an fp32 sum."""
        return self.precision != "fp32" and self.layout.micro_batches > 1


def place(settings: Settings, ranks: int, device: "torch.device") -> Placement:
    from outrigger.runtime.layers.cpu_layers import is_native
    from outrigger.runtime.layers.mixed_precision import DTYPES

    usual = "fp16" if device.type != "cpu" else "bf16" if is_native(DTYPES["bf16"]) else "fp32"
    config = check_file(settings, ranks, usual)
    layout, precision = _layout(config, settings, ranks), _precision(config, settings, usual)
    notes, others = notes_on(config, settings), _other_precisions(config, settings)
    for section in ("optimizer", "scheduler", "wandb"):
        config.pop(section, None)
    config.get("data_types", {}).pop("grad_accum_dtype", None)  # see accumulation.py
    config |= {key: value for key, (value, _) in _owned(settings, layout).items()}
    for half in ("fp16", "bf16"):
        config[half] = {**config.get(half, {}), "enabled": precision == half}
    # The optimizer is ours on every stage, also when its state is offloaded.
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    # DeepSpeed's own measure of throughput would stop the device twice in each micro-batch.
    config.setdefault("timers", {"throughput": {"enabled": False}})
    if at(config, "zero_optimization.stage") in (1, 2):
        # Tensor cores need each matrix on a 16-byte boundary of the flat buffer.
        config["zero_optimization"]["parameter_alignment"] = True
    compiles = device.type == "cuda" if settings.compile is None else settings.compile
    return Placement(config, layout, precision, compiles, notes, others)


def check_file(settings: Settings, ranks: int, usual: str | None = None) -> dict[str, Any]:
    """Return the file without its "auto"s, or raise with all of its conflicts at once.

    `usual` is the device's precision, where that is known.
    """
    file = settings.ds_config
    config = without_auto(stated := read_config(file))
    if "bfloat16" in config:  # DeepSpeed's older name
        config["bf16"] = config.pop("bfloat16")
    conflicts = list(wrong_keys(config, settings))
    if isinstance(zero := config.get("zero_optimization"), dict):
        if zero.pop("cpu_offload", False):  # another older name
            zero.setdefault("offload_optimizer", {"device": "cpu"})
        named = read_config("zero3")["zero_optimization"]
        for key in _SIZED_FOR_ENCODERS:
            if key in stated["zero_optimization"]:
                zero.setdefault(key, named[key])
    conflicts += _precision_conflicts(config, settings, usual)
    problems = [f"{file} {conflict}" for conflict in conflicts]
    try:
        layout = _layout(config, settings, ranks)
    except ConfigRefused as error:
        problems.append(str(error))
        layout = None
    for key, (value, source) in _owned(settings, layout).items():
        if config.get(key, value) != value:
            problems.append(
                f'{file} has {key} {config[key]!r}, but {source} {value}; write "auto" in the file'
            )
    if len(problems) > 1:
        listed = (f"({n}) {one.replace(f'{file} ', 'it ', 1)}" for n, one in enumerate(problems, 1))
        raise ConfigRefused(f"{file} has {len(problems)} conflicts: {'. '.join(listed)}")
    if problems:
        raise ConfigRefused(problems[0])
    return config


def _owned(settings: Settings, layout: BatchLayout | None) -> dict[str, tuple[float, str]]:
    """Return the keys that the settings decide, each with its value and where that comes from."""
    owned: dict[str, tuple[float, str]] = {
        "train_batch_size": (settings.effective_batch, "--batch-size × --grad-accum is"),
        # Always written: DeepSpeed's default is to clip at 1.
        "gradient_clipping": (settings.clip_grad, "--clip-grad is"),
    }
    if layout:
        owned["train_micro_batch_size_per_gpu"] = (
            layout.per_rank,
            "a rank's share of --batch-size is",
        )
        owned["gradient_accumulation_steps"] = (
            layout.micro_batches,
            "the batch calls for --grad-accum",
        )
    return owned


def _layout(config: dict[str, Any], settings: Settings, ranks: int) -> BatchLayout:
    batch, effective = settings.batch_size, settings.effective_batch
    per_rank = config.get("train_micro_batch_size_per_gpu")
    if per_rank is None:
        if batch % ranks:
            lower = batch - batch % ranks
            choices = " or ".join(str(size) for size in (lower, lower + ranks) if size)
            raise ConfigRefused(
                f"--batch-size {batch} does not divide among {ranks} ranks; use {choices}"
            )
        return BatchLayout(batch // ranks, settings.grad_accum, ranks)
    stated = f"{settings.ds_config} has train_micro_batch_size_per_gpu {per_rank!r}"
    if not isinstance(per_rank, int) or per_rank < 1:
        raise ConfigRefused(f'{stated}; write a positive whole number without quotes, or "auto"')
    if effective % (per_rank * ranks):
        raise ConfigRefused(
            f"{stated}, but on {ranks} ranks that does not divide --batch-size × --grad-accum, "
            f"which is {effective}"
        )
    return BatchLayout(per_rank, effective // (per_rank * ranks), ranks)


def _precision_conflicts(
    config: dict[str, Any], settings: Settings, usual: str | None
) -> Iterator[str]:
    asked = settings.precision
    stated = {half: at(config, f"{half}.enabled") for half in ("fp16", "bf16")}
    for half, enabled in stated.items():
        if not isinstance(enabled, bool | None):
            yield f'has {half}.enabled {enabled!r}; write true, false or "auto"'
        elif asked != "auto" and enabled not in (None, asked == half):
            yield (
                f"has {half}.enabled {str(enabled).lower()}, but --precision is {asked}; "
                'write "auto" in the file'
            )
    if all(enabled is True for enabled in stated.values()) and asked == "auto":
        yield "enables both fp16 and bf16; keep one"
    precision = _precision(config, settings, usual or "fp16")
    if str(config.get("communication_data_type")).lower() == "fp16" and precision != "fp16":
        yield (
            f"sends gradients as fp16, in which a {precision} run's would underflow; "
            "remove communication_data_type"
        )


def _precision(config: dict[str, Any], settings: Settings, usual: str) -> str:
    if settings.precision != "auto":
        return settings.precision
    for half in ("fp16", "bf16"):
        if at(config, f"{half}.enabled"):
            return half
    return "fp32" if at(config, f"{usual}.enabled") is False else usual


def _other_precisions(config: dict[str, Any], settings: Settings) -> tuple[str, ...]:
    if settings.precision != "auto" or at(config, "fp16.enabled") or at(config, "bf16.enabled"):
        return ()
    return ("fp32",) if at(config, "bf16.enabled") is False else ("bf16", "fp32")
