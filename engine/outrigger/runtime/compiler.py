"""`torch.compile` for blocks, heads and losses, each compared with its eager form at first use.

If one differs or cannot be compiled, on any rank, all ranks go on in eager mode. Later in the run
they no longer confer: that rank goes on eagerly alone, or stops the run if they must be alike.
"""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from outrigger.models.encoders import first_line
from outrigger.runtime.compile_check import Pass, largest_gap, tolerance
from outrigger.runtime.distributed import collectives, watchdog
from outrigger.runtime.layers.batch_norm import spans_ranks
from outrigger_data.errors import UserError

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

WATCHED_STEPS = 4
"""For so long the ranks compare notes after each step. By then nothing should compile."""

# Dropout then draws what it draws in eager mode, so the two can be compared and exchanged.
INDUCTOR: dict[str, Any] = {"fallback_random": True}
# Blocks of one class share their code, and each of their shapes counts as a recompilation.
DYNAMO = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}

CANNOT = "cannot be compiled"

_active: "Compiler | None" = None


def compiled(function: F, varying: Sequence[int | str] = (), in_lockstep: bool = False) -> F:
    """Return `function`, to be compiled within `Compiler.step`. It may be a module's `forward`.

    `varying` are the arguments, by position or name, whose first axis changes from call to call.
    `in_lockstep` says that all ranks call it together, and that collectives depend on its mode.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _active is None:
            return function(*args, **kwargs)
        return _active.call(function, varying, in_lockstep, args, kwargs)

    return cast(F, call)


def is_compiled(module: nn.Module) -> bool:
    return "is_compiled" in vars(module)


def is_on() -> bool:
    """Whether this is a step of a run that compiles, and has not fallen back."""
    return _active is not None and _active.is_on


class Compiler:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._compared: set[Any] = set()
        self._problem: str | None = None
        self._graphs: list[int] = []
        """How many there were after each of the first steps."""

    @contextmanager
    def step(self) -> Iterator[None]:
        """Every rank takes each step within this."""
        global _active
        if not self.is_on:
            yield
            return
        _tell_the_watchdog()
        _active = self
        try:
            with torch._dynamo.config.patch(DYNAMO):
                yield
        finally:
            _active = None
        if len(self._graphs) < WATCHED_STEPS:
            self._graphs.append(graphs_compiled())
            if len(set(self._graphs)) == WATCHED_STEPS:
                self._problem = self._problem or "something compiles anew at every step"
            self._settle()

    def call(
        self,
        function: Callable[..., Any],
        varying: Sequence[int | str],
        in_lockstep: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not self.is_on or (self._problem and not in_lockstep) or _is_within_a_checkpoint():
            return function(*args, **kwargs)
        if function not in self._functions:
            self._functions[function] = torch.compile(
                function, fullgraph=True, dynamic=False, options=INDUCTOR
            )
        fused = partial(_with_varying_rows, self._functions[function], varying)
        module = args[0] if isinstance(args[0], nn.Module) else None
        named = [*enumerate(args), *kwargs.items()]
        shapes = (x.shape[key in varying :] for key, x in named if isinstance(x, Tensor))
        is_new = (use := (function, module, torch.is_grad_enabled(), *shapes)) not in self._compared
        confers = in_lockstep and (not self._graphs or collectives.world_size() == 1)
        if confers:  # the ranks compare together, even if their shapes differ
            is_new = _on_any_rank(is_new)
        if not is_new:
            return fused(*args, **kwargs)
        self._compared.add(use)
        if not confers and module is not None and spans_ranks(module):
            return fused(*args, **kwargs)  # alone, a trial pass would unpair SyncBN's collectives
        problem = _compare(function, fused, Pass(module, args, kwargs))
        watchdog.note_progress()
        if in_lockstep and not confers:
            if problem:
                raise UserError(
                    f"{problem} on a new shape, and ZeRO-3 needs all ranks in one mode; "
                    "add --no-compile and --resume auto"
                )
            return fused(*args, **kwargs)
        self._problem = self._problem or problem
        if confers:
            self._settle()
        elif problem and len(self._graphs) == WATCHED_STEPS:
            log.warning("%s goes on eagerly: %s", collectives.name(collectives.rank()), problem)
        return (function if self._problem or not self.is_on else fused)(*args, **kwargs)

    def _settle(self) -> None:
        """A collective."""
        if not (self.is_on and _on_any_rank(bool(self._problem))):
            return
        problems = collectives.all_gather_objects(self._problem)
        # A rank that cannot compile also spoils the others' comparison of a block with SyncBN.
        ranks = [rank for rank, problem in enumerate(problems) if problem]
        rank = min(ranks, key=lambda rank: CANNOT not in str(problems[rank]))
        self.is_on = False
        if collectives.rank() == 0:
            where = "" if len(set(problems)) == 1 else f" on {collectives.name(rank)}"
            log.warning("training runs eagerly, without torch.compile: %s%s", problems[rank], where)


def backward_options(module: nn.Module | None) -> AbstractContextManager[Any]:
    """The backward pass is compiled with the forward pass, so that both fail at one place."""
    # Under any budget below 1, the partitioner first recomputes all but the matrix products.
    budget = 0.99 if hasattr(module, "recomputes_cheap_layers") else 1.0
    return torch._functorch.config.patch(
        force_non_lazy_backward_lowering=True, activation_memory_budget=budget
    )


def graphs_compiled() -> int:
    """In this process, so far."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def _is_within_a_checkpoint() -> bool:
    """An encoder's own, around a block. Its two passes must be alike, and so are both eager."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True) or (None, None)
    is_recomputing = torch._C._current_graph_task_id() != -1
    return is_recomputing or getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def _on_any_rank(holds: bool) -> bool:
    return bool(collectives.all_sum(torch.tensor([float(holds)])))


def _with_varying_rows(
    function: Callable[..., Any], varying: Sequence[int | str], /, *args: Any, **kwargs: Any
) -> Any:
    for key in varying:
        for tensor in tree_leaves(args[key] if isinstance(key, int) else kwargs.get(key, ())):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return function(*args, **kwargs)


def _compare(eager: Callable[..., Any], fused: Callable[..., Any], trial: Pass) -> str | None:
    """Return what is wrong with the compiled form, if anything."""
    name = type(trial.module).__name__ if trial.module is not None else eager.__name__.strip("_")
    expected, graphs, started = None, graphs_compiled(), time.monotonic()
    try:
        expected = trial.run(eager)  # which a reentrant checkpoint refuses
        with backward_options(trial.module), warnings.catch_warnings(action="ignore"):
            found = trial.run(fused)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.debug("compiling %s failed", name, exc_info=True)
        if expected:
            trial.run(eager)  # the ranks that did compile it are waiting in its collectives
        cause = getattr(error, "inner_exception", error)
        return f"{name} {CANNOT} ({first_line(cause)})"
    if graphs_compiled() > graphs:
        log.info("compiled %s in %.0f s", name, time.monotonic() - started)
    kind, gap = largest_gap(found, expected)
    log.debug("compiled, %s gives %s that are %.1e off", name, kind, gap)
    return None if gap <= tolerance(expected) else f"compiled, {name} gives {kind} {gap:.0%} off"


def _tell_the_watchdog() -> None:
    handler = torch._dynamo.callback_handler
    if watchdog.begin_compiling not in handler.start_callbacks:
        handler.register_start_callback(watchdog.begin_compiling)
        handler.register_end_callback(watchdog.end_compiling)
