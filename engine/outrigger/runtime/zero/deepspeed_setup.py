"""What DeepSpeed needs before it starts, and its refusals as one line."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfigError
from pydantic import ValidationError

from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.config.reading import ConfigRefused
from outrigger.runtime.zero.linear import replace_deepspeeds_linear


def set_up_deepspeed() -> None:
    _adapt_to_the_cpu()
    _import_muon_uncompiled()
    replace_deepspeeds_linear()


def _import_muon_uncompiled() -> None:
    """Every engine imports this optimizer, whose decorators take 2 s to import the compiler."""
    compiler = importlib.import_module("deepspeed.runtime.compiler")
    usual, vars(compiler)["compile"] = compiler.compile, lambda: compiler.dummy_decorator
    try:
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        vars(compiler)["compile"] = usual


def _adapt_to_the_cpu() -> None:
    if collectives.device().type == "cpu":
        # It would spend half a minute compiling an all-reduce that serves only inference.
        vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
        # PyTorch emulates fp16 on any CPU, so the real fp16 engine can run.
        get_accelerator().is_fp16_supported = lambda: True


@contextmanager
def refusals(file: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise ConfigRefused(f"DeepSpeed refuses {key} in {file}: {problem['msg']}") from error
    except (AssertionError, ValueError, NotImplementedError, DeepSpeedConfigError) as error:
        raise ConfigRefused(f"DeepSpeed refuses {file}: {error}") from error
