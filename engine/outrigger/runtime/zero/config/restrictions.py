"""The keys of a DeepSpeed file that are refused: mistyped, or making the update wrong."""

import difflib
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from outrigger.runtime.zero.config.file_defaults import OPTIMIZERS, stated_optimizer
from outrigger.runtime.zero.config.reading import at
from outrigger.settings.definitions import Settings

_SKIPPING = "steps with a non-finite gradient must be skipped"
_MASTERS = "master weights and optimizer state are fp32"
_WHOLE = "ranks divide only the batch"
_IN_MEMORY = "optimizer state and weights stay in GPU or CPU memory"
_EACH_STEP = "the optimizer updates every weight at every step"
_UNQUANTIZED = "weights and gradients keep the run's precision"
_OWN_LOOP = "the training loop and the loader are Outrigger's"
_LAYERS = "Outrigger chooses the leaf modules that ZeRO-3 gathers, which are the blocks"

# Keys with which the update would be silently wrong: the values allowed, and the reason.
RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "torch_autocast.enabled": ((False,), "--precision chooses mixed precision"),
    "amp.enabled": ((False,), "--precision chooses mixed precision"),
    "fp16.auto_cast": ((False,), "the model converts its own input"),
    "fp16.fp16_master_weights_and_grads": ((False,), _MASTERS),
    "bf16.bf16_master_weights_and_grads": ((False,), _MASTERS),
    "bf16.bf16_optimizer_states": ((False,), _MASTERS),
    "bf16.check_grad_overflow": ((True,), _SKIPPING),
    "data_types.buffer_dtype": (("fp32",), "BatchNorm's statistics are fp32"),
    "data_types.grad_accum_dtype": (("fp32",), "gradients accumulate in fp32"),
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

# DeepSpeed ignores a top-level key that it does not know, so a slip in these would go unseen.
_EASILY_MISTYPED = (
    "zero_optimization",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


def wrong_keys(config: dict[str, Any], settings: Settings) -> Iterator[str]:
    """Yield each fault, in words that follow the file's name."""
    for key in config:
        close = difflib.get_close_matches(key.lower(), _EASILY_MISTYPED, n=1, cutoff=0.85)
        if not key.isidentifier():
            yield f"has the key {key!r}; write it in plain double quotes"
        elif close and key != close[0]:
            yield f"has the unknown key {key!r}; did you mean {close[0]}?"
    for key in ("zero_optimization", "fp16", "bf16", "optimizer", "data_types"):
        if not isinstance(config.get(key, {}), dict):
            yield f"has {key} {config[key]!r}, but it should be a {{...}} section"
    for key, (allowed, reason) in RESTRICTED.items():
        if (value := at(config, key)) is not None and value not in allowed:
            yield f"sets {key} to {value!r}, but {reason}; remove it"
    if at(config, "comet.enabled") and find_spec("comet_ml") is None:
        yield "enables comet, which is not installed; run `pip install comet_ml`, or remove it"
    kind = stated_optimizer(config).get("optimizer")
    if kind not in (None, *OPTIMIZERS.values()) and not settings.was_given("optimizer"):
        yield f"has the optimizer {kind}, which Outrigger lacks; choose one with --optimizer"
