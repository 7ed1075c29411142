"""From a DeepSpeed file and the settings to the config that DeepSpeed is given.

The settings own the mathematics and the file owns the placement. Where the file speaks of the
mathematics, it must say "auto" or agree.
"""

import difflib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hjson
import torch

from outrigger.data.batch_layout import BatchLayout
from outrigger.runtime.layers.cpu_layers import is_native
from outrigger.runtime.layers.mixed_precision import DTYPES
from outrigger.settings.definitions import Settings
from outrigger.settings.value_types import DS_CONFIGS
from outrigger_data.errors import UserError
from outrigger_data.json_files import parse_json

# A wheel carries the files inside the package; a checkout has them at its top.
_PACKAGE = Path(__file__).parents[2]
NAMED = next(p for p in (_PACKAGE / "ds_configs", _PACKAGE.parents[1] / "ds_configs") if p.is_dir())

_SKIPPING = "steps with a non-finite gradient must be skipped"
_MASTERS = "master weights and optimizer state are fp32"
_WHOLE = "ranks divide only the batch"
_IN_MEMORY = "optimizer state and weights stay in GPU or CPU memory"
_EACH_STEP = "the optimizer updates every weight at every step"
_UNQUANTIZED = "weights and gradients keep the run's precision"
_OWN_LOOP = "the training loop and the loader are Outrigger's"
_LAYERS = "ZeRO-3 must gather layer by layer, or it frees weights that another view still needs"

# Keys with which the update would be silently wrong: the values allowed, and the reason.
RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "scheduler": ((), "the method's schedule sets the learning rate"),
    "torch_autocast.enabled": ((False,), "--precision chooses mixed precision"),
    "amp.enabled": ((False,), "--precision chooses mixed precision"),
    "fp16.auto_cast": ((False,), "the model converts its own input"),
    "fp16.fp16_master_weights_and_grads": ((False,), _MASTERS),
    "bf16.bf16_master_weights_and_grads": ((False,), _MASTERS),
    "bf16.bf16_optimizer_states": ((False,), _MASTERS),
    "bf16.check_grad_overflow": ((True,), _SKIPPING),
    "data_types.buffer_dtype": (("fp32",), "BatchNorm's statistics are fp32"),
    "data_types.keep_in_fp32_modules": (([],), "all weights compute in the run's precision"),
    "gradient_allreduce_op": (("mean",), "gradients are averaged over the ranks"),
    "managed_gradient_accumulation": ((True,), "DeepSpeed counts the micro-batches"),
    "sequence_parallel_size": ((1,), _WHOLE),
    "tensor_parallel.autotp_size": ((0, 1), _WHOLE),
    "zero_optimization.compute_grad_norm": ((True,), _SKIPPING),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), _IN_MEMORY),
    "zero_optimization.offload_param.device": (("none", "cpu"), _IN_MEMORY),
    "zero_optimization.offload_optimizer.ratio": ((1,), "a part needs DeepSpeed's own Adam"),
    "zero_optimization.offload_optimizer.super_offload": (
        (False,),
        "it needs DeepSpeed's own Adam",
    ),
    "zero_optimization.zero_quantized_weights": ((False,), _UNQUANTIZED),
    "zero_optimization.zero_quantized_nontrainable_weights": ((False,), _UNQUANTIZED),
    "zero_optimization.zero_quantized_gradients": ((False,), _UNQUANTIZED),
    "quantization.subchannel.enabled": ((False,), _UNQUANTIZED),
    "zero_optimization.stage3_module_granularity_threshold": ((0,), _LAYERS),
    "zero_optimization.leaf_module": (({},), _LAYERS),
    "zero_optimization.legacy_stage1": ((False,), "DeepSpeed no longer has it"),
    "expert_parallel.enabled": ((False,), _WHOLE),
    "hybrid_engine.enabled": ((False,), _OWN_LOOP),
    "data_efficiency.enabled": ((False,), _OWN_LOOP),
    "autotuning.enabled": ((False,), "it ends the run after a few steps (see `outrigger tune`)"),
    "zero_optimization.zenflow": ((), _EACH_STEP),
    "zero_optimization.reflow": ((), _EACH_STEP),
}

TRACKERS = {"wandb": "wandb", "comet": "comet_ml"}
"""DeepSpeed's sections for trackers, and the package that each imports."""

# DeepSpeed ignores a top-level key that it does not know, so a slip in these would go unseen.
_EASILY_MISTYPED = (
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


class ConfigRefused(UserError):
    """Another DeepSpeed file might do."""


@dataclass(frozen=True)
class Placement:
    config: dict[str, Any]
    layout: BatchLayout
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def stage(self) -> int:
        return int(_at(self.config, "zero_optimization.stage") or 0)

    @property
    def offloads(self) -> bool:
        return _at(self.config, "zero_optimization.offload_optimizer.device") == "cpu"


def place(settings: Settings, ranks: int, device: torch.device) -> Placement:
    file = settings.ds_config
    config = _without_auto(read_config(file))
    if "bfloat16" in config:  # DeepSpeed's older name
        config["bf16"] = config.pop("bfloat16")
    _check_keys(config, file)
    if _at(config, "zero_optimization.cpu_offload"):  # another older name
        config["zero_optimization"].setdefault("offload_optimizer", {"device": "cpu"})
        del config["zero_optimization"]["cpu_offload"]
    _check_optimizer(config.pop("optimizer", {}), settings)
    layout = _layout(config, settings, ranks)
    precision = _precision(config, settings, device)
    if str(config.get("communication_data_type")).lower() == "fp16" and precision != "fp16":
        raise ConfigRefused(
            f"{file} sends gradients as fp16, in which a {precision} run's would underflow; "
            "remove communication_data_type"
        )

    owned = {
        "train_batch_size": (layout.effective, "--batch-size × --grad-accum is"),
        "train_micro_batch_size_per_gpu": (layout.per_rank, "a rank's share of --batch-size is"),
        "gradient_accumulation_steps": (layout.micro_batches, "the batch calls for --grad-accum"),
        # Always written: DeepSpeed's default is to clip at 1.
        "gradient_clipping": (settings.clip_grad, "--clip-grad is"),
    }
    for key, (value, source) in owned.items():
        if config.setdefault(key, value) != value:
            raise ConfigRefused(
                f'{file} has {key} {config[key]!r}, but {source} {value}; write "auto" in the file'
            )
        config[key] = value
    for half in ("fp16", "bf16"):
        config[half] = {**config.get(half, {}), "enabled": precision == half}
    # The optimizer is ours on every stage, also when its state is offloaded.
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    # DeepSpeed's own measure of throughput would stop the device twice in each micro-batch.
    config.setdefault("timers", {"throughput": {"enabled": False}})
    return Placement(config, layout, precision)


def read_config(name_or_file: str) -> dict[str, Any]:
    path = NAMED / f"{name_or_file}.json" if name_or_file in DS_CONFIGS else Path(name_or_file)
    if not path.is_file():
        raise ConfigRefused(
            f"--ds-config {name_or_file} is neither a file nor one of {', '.join(DS_CONFIGS)}"
        )

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ConfigRefused(f"{path} has the key {repeated[0]!r} twice")
        return dict(pairs)

    try:  # with hjson, as DeepSpeed reads it: comments and trailing commas are allowed
        text = path.read_text("utf-8-sig")
        config = parse_json(text, path, lambda s: hjson.loads(s, object_pairs_hook=without_repeats))
    except (ValueError, IndexError, OverflowError) as error:  # an open comment; 1e400
        raise ConfigRefused(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(config, dict) or not text.strip():
        raise ConfigRefused(f"{path} is not a DeepSpeed config: it should hold one JSON object")
    return config


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Leave out each "auto": we or DeepSpeed's default then supply the value."""
    kept = {k: v for k, v in section.items() if v is not None and str(v).strip().lower() != "auto"}
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _at(config: dict[str, Any], dotted: str) -> Any:
    value: Any = config
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _check_keys(config: dict[str, Any], file: str) -> None:
    for key in config:
        if not key.isidentifier():
            raise ConfigRefused(f"{file} has the key {key!r}; write it in plain double quotes")
        close = difflib.get_close_matches(key.lower(), _EASILY_MISTYPED, n=1, cutoff=0.85)
        if close and key != close[0]:
            raise ConfigRefused(f"{file} has the unknown key {key!r}; did you mean {close[0]}?")
    for key in ("zero_optimization", "fp16", "bf16", "optimizer"):
        if not isinstance(config.get(key, {}), dict):
            raise ConfigRefused(
                f"{file} has {key} {config[key]!r}, but it should be a {{...}} section"
            )
    for key, (allowed, reason) in RESTRICTED.items():
        value = _at(config, key)
        if value is not None and value not in allowed:
            raise ConfigRefused(f"{file} sets {key} to {value!r}, but {reason}; remove it")
    for section, package in TRACKERS.items():
        if _at(config, f"{section}.enabled") and find_spec(package) is None:
            raise ConfigRefused(
                f"{file} enables {section}, which is not installed; run `pip install {package}`, "
                "or remove that section"
            )


def _check_optimizer(section: dict[str, Any], settings: Settings) -> None:
    """A file may describe the optimizer, as those written for other trainers do, if it agrees."""
    momentum = getattr(settings, "momentum", None)
    ours = {
        "type": (settings.optimizer, "--optimizer"),
        "lr": (settings.scaled_lr, "--lr, scaled by the batch,"),
        "weight_decay": (settings.weight_decay, "--weight-decay"),
        "momentum": (momentum, "--momentum"),
        "betas": ([momentum, 0.999], "the method's"),
        "eps": (1e-8, "the method's"),
    }
    stated = {"type": str(section.get("type", settings.optimizer)).lower()}
    for key, value in (stated | section.get("params", {})).items():
        expected, source = ours.get(key, ("not to set it", "the method's choice"))
        if value != expected:
            raise ConfigRefused(
                f"{settings.ds_config} has optimizer {key} {value!r}, but {source} is {expected}; "
                "remove the file's optimizer section"
            )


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


def _precision(config: dict[str, Any], settings: Settings, device: torch.device) -> str:
    file, asked = settings.ds_config, settings.precision
    stated = {half: _at(config, f"{half}.enabled") for half in ("fp16", "bf16")}
    for half, enabled in stated.items():
        if not isinstance(enabled, bool | None):
            raise ConfigRefused(
                f'{file} has {half}.enabled {enabled!r}; write true, false or "auto"'
            )
        if asked != "auto" and enabled not in (None, asked == half):
            raise ConfigRefused(
                f"{file} has {half}.enabled {str(enabled).lower()}, but --precision is {asked}; "
                'write "auto" in the file'
            )
    if all(stated.values()):
        raise ConfigRefused(f"{file} enables both fp16 and bf16; keep one")
    if asked != "auto":
        return asked
    for half, enabled in stated.items():
        if enabled:
            return half
    usual = "fp16" if device.type != "cpu" else "bf16" if is_native(torch.bfloat16) else "fp32"
    return "fp32" if stated.get(usual) is False else usual
