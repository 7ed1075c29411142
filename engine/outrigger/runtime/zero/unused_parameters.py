"""Parameters that get no gradient, on some ranks or on all, as with LayerDrop or experts.

One that some rank used gets the mean gradient, with zeros from the others. One that no rank used
stays as it is, with its optimizer state, as it would in plain PyTorch.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from outrigger.data.async_copies import upload
from outrigger.models.encoders import graph_nodes
from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.accumulation import GradientSum
from outrigger.runtime.zero.partitions import Fragment
from outrigger_data.errors import UserError


def will_get_gradient(accumulator: Any) -> bool:
    """Ask this within a backward pass, of a parameter's `get_gradient_edge(...).node`."""
    return bool(torch._C._will_engine_execute_node(accumulator))


def _has_reentrant_checkpoint(node: Any) -> bool:
    """The parameters within one are no part of the graph, and get gradients all the same."""
    return any("Checkpoint" in one.name() for one in graph_nodes(node))


class OrderedReduction:
    """Hands stages 0 to 2 every parameter's gradient, in the same order on every rank.

    DeepSpeed fills its buckets as the gradients come, so ranks whose graphs differ would add up
    different parameters.
    """

    def __init__(
        self,
        engine: Any,
        early: list[nn.Parameter],
        late: list[nn.Parameter],
        has_syncbn: bool,
        total: GradientSum | None,
    ) -> None:
        """`early` go as soon as it is their turn, and `late` at the end of the backward pass.

        With a `total`, all go at the end of the last micro-batch.
        """
        self._total, self._is_last = total, engine.is_gradient_accumulation_boundary
        zero, self._order, self._has_syncbn = engine.optimizer, early + late, has_syncbn
        self._reduce: Callable[[nn.Parameter, int], None] = lambda parameter, group: None
        self._early: list[Any] = []
        """The accumulators of `early`, if DeepSpeed reduces anything before the end."""
        if hasattr(zero, "process_gradients"):
            self._reduce, zero.process_gradients = zero.process_gradients, self._arrive
            if (zero.partition_gradients or zero.overlap_comm) and not total:
                self._early = [get_gradient_edge(parameter).node for parameter in early]
        self._places = {parameter: place for place, parameter in enumerate(self._order)}
        self._arrived: set[nn.Parameter] = set()
        self._done = self._task = 0
        self._is_whole_graph: Callable[[], bool] = lambda: False
        self._epilogue, engine._backward_epilogue = engine._backward_epilogue, self._finish

    def begin(self, loss_node: Any) -> None:
        """Call this at the start of a backward pass, from within it."""
        self._task = torch._C._current_graph_task_id()
        self._is_whole_graph = cache(lambda: not _has_reentrant_checkpoint(loss_node))

    def _arrive(self, parameter: nn.Parameter, group: int) -> None:
        if self._places[parameter] < self._done:
            raise UserError(
                "the encoder computes gradients in a backward pass of its own, after ZeRO has "
                "sent them; checkpoint with use_reentrant=False, or use --ds-config zero1"
            )
        if torch._C._current_graph_task_id() != self._task:
            return  # from a reentrant checkpoint, which may add to this gradient again
        self._arrived.add(parameter)
        while self._done < len(self._early) and self._is_next_settled():
            self._hand_over()

    def _is_next_settled(self) -> bool:
        """Among SyncBN, a gradient that will not come must not hold up the others.

        Each bucket then leaves between the same two of its collectives on every rank. Otherwise
        the ranks could wait for each other.
        """
        if self._order[self._done] in self._arrived:
            return True
        will_not_come = self._has_syncbn and not will_get_gradient(self._early[self._done])
        return will_not_come and self._is_whole_graph()

    def _finish(self) -> None:
        if self._total:
            self._total.add(self._is_last())
        while self._done < len(self._order) and (self._is_last() or not self._total):
            self._hand_over()
        self._arrived, self._done, self._is_whole_graph = set(), 0, lambda: False
        self._epilogue()

    def _hand_over(self) -> None:
        parameter = self._order[self._done]
        self._done += 1
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._reduce(parameter, 0)


class UnusedParameters:
    """Takes back what weight decay and momentum would do to a parameter that no rank used."""

    def __init__(self, fragments: dict[nn.Parameter, Fragment], optimizer: Any) -> None:
        self._fragments, self._optimizer = fragments, optimizer
        self._used: set[nn.Parameter] = set()
        self._kept: list[tuple[Tensor, Tensor]] = []
        for parameter in fragments:
            parameter.register_post_accumulate_grad_hook(self._used.add)
        optimizer.register_step_post_hook(self._put_back)

    def set_aside(self) -> None:
        """Call this before each update. A rank that has used every parameter waits for nothing."""
        device, uses_all = collectives.device(), len(self._used) == len(self._fragments)
        if uses_all:
            own = torch.ones(len(self._fragments), device=device)
        else:
            own = upload(torch.tensor([float(p in self._used) for p in self._fragments]), device)
        users = collectives.all_sum(own)
        self._used.clear()
        self._kept = []
        if uses_all:
            return
        for fragment, count in zip(self._fragments.values(), users.tolist(), strict=True):
            if not count:
                state = self._optimizer.state[fragment.master]
                for held in (fragment.master, *(state[key] for key in self._optimizer.state_keys)):
                    self._kept.append((piece := fragment.within(held), piece.clone()))

    def _put_back(self, *_: object) -> None:
        """Within the step, so before DeepSpeed copies the masters to the ranks."""
        for piece, before in self._kept:
            piece.copy_(before)
