"""A plain copy of an encoder to score during a run, so that ZeRO and BatchNorm never notice."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger.runtime.layers.mixed_precision import DTYPES, prepare
from outrigger.runtime.zero.engine import Engine


class NoRoom(Exception):
    """Some rank's device cannot hold the copy. Every rank raises it at the same point."""


class EncoderCopy:
    """It has no heads but a task's. Its parameters take memory only while it is in use."""

    def __init__(self, student: Network, precision: str) -> None:
        """Call this before DeepSpeed takes the student apart."""
        unscored = [] if student.task else list(student.children())[1:]
        heads = {id(head): torch.nn.Identity() for head in unscored}
        blanks = {id(p): torch.nn.Parameter(_blank(p)) for p in student.parameters()}
        self.network = copy.deepcopy(student, heads | blanks).requires_grad_(False).eval()
        on_cpu = collectives.device().type == "cpu"  # where mixed precision is seldom faster
        prepare(self.network, DTYPES["fp32" if on_cpu else precision], sync_bn=False)
        self._release()

    @contextmanager
    def holding(self, source: Engine | Mapping[str, torch.Tensor]) -> Iterator[Network]:
        """Give the copy with the engine's weights, or with rank 0's state dict. A collective."""
        try:
            self._allocate()
            with torch.no_grad():
                self._fill(source)
                yield self.network
        finally:
            self._release()

    def _allocate(self) -> None:
        try:
            for parameter in self.network.parameters():
                parameter.data = parameter.new_empty(parameter.shape)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        if not all(collectives.all_gather_objects(fits)):
            raise NoRoom

    def _fill(self, source: Engine | Mapping[str, torch.Tensor]) -> None:
        own = self.network.state_dict()
        whole = source.untrained() if isinstance(source, Engine) else source
        untrained = {name: tensor for name, tensor in whole.items() if name in own}
        for name, tensor in untrained.items():
            own[name].copy_(tensor)
        # Where BatchNorm is per rank, rank 0's statistics are the ones that a checkpoint holds.
        collectives.copy_from_first_rank(own[name] for name in untrained)
        trained = [name for name in own if name not in untrained]
        if trained and isinstance(source, Engine):
            for names, weights in source.weights(trained):
                torch._foreach_copy_([own[name] for name in names], weights)

    def _release(self) -> None:
        for parameter in self.network.parameters():
            parameter.data = _blank(parameter)


def _blank(like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(()).expand(like.shape)
