"""The teacher: a plain module on each rank, which neither ZeRO nor the optimizer sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from outrigger.checkpoint.format import FILE_ELEMENTS
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger.runtime.layers.batch_norm import BatchNorm, Sync
from outrigger.runtime.layers.folded_norms import fold_norms
from outrigger.runtime.parallelize import parallelize_teacher
from outrigger.runtime.zero.ds_config import Placement
from outrigger.runtime.zero.engine import Engine
from outrigger.runtime.zero.lockstep import keep_in_lockstep
from outrigger.runtime.zero.partitions import gather_shards, in_buckets, own_shard

WIDENED_ELEMENTS = 1 << 23


class NoTeacher:
    network: Network | None = None

    def follow(self, student: Engine, momentum: float) -> None:
        pass

    def sizes(self) -> dict[str, int]:
        """Return the elements of each tensor that a checkpoint holds."""
        return {}

    def collect(self, names: list[str], owner: int) -> dict[str, Tensor]:
        """Bring copies of these, in fp32, to the owner's CPU. A collective."""
        return {}


class FrozenTeacher(NoTeacher):
    """In eval mode, and never changed, so it has no fp32 copy and a checkpoint nothing of it."""

    def __init__(self, network: Network, placement: Placement, folds: bool) -> None:
        self.network = network.requires_grad_(False).eval()
        if folds:
            fold_norms(network)
        parallelize_teacher(network, placement, sync_bn=False)
        # A convolution would otherwise copy its weight into this layout at every call.
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)


class EmaTeacher(NoTeacher):
    """An EMA of the student's parameters, with BatchNorm statistics of its own.

    The average is kept in fp32, since in half precision its small steps would round to nothing.
    """

    network: Network

    def __init__(self, network: Network, student: Engine, sync_bn: Sync, in_eval: bool) -> None:
        self.network = network.requires_grad_(False).train()
        is_parameter = {name for name, _ in network.named_parameters()}.__contains__
        self._exact: dict[str, Tensor] = {}
        self._following: list[str] = []
        self._rounds = student.placement.dtype != torch.float32

        def take(names: list[str], whole: Tensor) -> None:
            if is_parameter(names[0]) and not student.is_fixed_at(names[0], whole):
                self._following.append(names[0])
            self._exact |= dict.fromkeys(names, self._kept(names[0], whole))

        parallelize_teacher(network, student.placement, sync_bn, take)
        self._parameters = dict(network.named_parameters())
        for layer in network.modules() if in_eval else ():
            layer.training = isinstance(layer, BatchNorm)  # nothing else would move its statistics
        keep_in_lockstep(network, gathers_weights=False)

    def _kept(self, name: str, whole: Tensor) -> Tensor:
        return whole

    @torch.no_grad()
    def follow(self, student: Engine, momentum: float) -> None:
        for names, weights in student.weights(self._following):
            self._move(average := [self._exact[name] for name in names], weights, momentum)
            if self._rounds:
                torch._foreach_copy_([self._parameters[name] for name in names], average)

    def _move(self, average: list[Tensor], weights: list[Tensor], momentum: float) -> None:
        if self._rounds:
            torch._foreach_mul_(average, momentum)
            for part, widened in _in_fp32(average, weights):
                torch._foreach_add_(part, widened, alpha=1 - momentum)
        else:
            torch._foreach_lerp_(average, weights, 1 - momentum)

    def sizes(self) -> dict[str, int]:
        return {name: tensor.numel() for name, tensor in self.network.state_dict().items()}

    def collect(self, names: list[str], owner: int) -> dict[str, Tensor]:
        state = self.network.state_dict() | self._exact if collectives.rank() == owner else {}
        return {name: state[name].to("cpu", copy=True) for name in names if state}


class ShardedTeacher(EmaTeacher):
    """Each rank averages its shard of every tensor: the part that ZeRO-3 gives it of the student.

    So no fp32 weight travels. The ranks gather only the result, in the run's precision.
    """

    def __init__(
        self, network: Network, student: Engine, sync_bn: Sync, in_eval: bool, on_host: bool
    ) -> None:
        self._home = torch.device("cpu") if on_host else collectives.device()
        self._shapes = {n: p.shape for n, p in network.named_parameters(remove_duplicate=False)}
        super().__init__(network, student, sync_bn, in_eval)
        sizes = {name: self._parameters[name].numel() for name in self._following}
        self._buckets: list[tuple[list[str], Tensor]] = []
        for names in in_buckets(sizes, FILE_ELEMENTS):
            shards = [self._exact[name] for name in names]
            self._buckets.append((names, flat := torch.cat(shards)))
            for shard, piece in zip(shards, flat.split(list(map(len, shards))), strict=True):
                shard.data = piece  # for each of a tied parameter's names

    def _kept(self, name: str, whole: Tensor) -> Tensor:
        return own_shard(whole).to(self._home, copy=True) if name in self._shapes else whole

    @torch.no_grad()
    def follow(self, student: Engine, momentum: float) -> None:
        for names, average in self._buckets:
            self._move([average], [torch.cat(student.shards(names)).to(self._home)], momentum)
            rounded = average.to(student.placement.dtype).to(collectives.device())
            weights = gather_shards(rounded, [self._shapes[name] for name in names])
            torch._foreach_copy_([self._parameters[name] for name in names], weights)

    def collect(self, names: list[str], owner: int) -> dict[str, Tensor]:
        tensors = super().collect([name for name in names if name not in self._shapes], owner)
        if sharded := [name for name in names if name in self._shapes]:
            own = torch.cat([self._exact[name] for name in sharded]).to(collectives.device())
            wholes = gather_shards(own, [self._shapes[name] for name in sharded])
            if collectives.rank() == owner:
                tensors |= {n: t.to("cpu", copy=True) for n, t in zip(sharded, wholes, strict=True)}
        return tensors


def _in_fp32(
    average: list[Tensor], weights: list[Tensor]
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """A GPU adds lists of two types tensor by tensor, but converts a list in one launch."""
    if weights[0].is_cpu:
        yield average, weights
        return
    for bucket in in_buckets(dict(enumerate(map(Tensor.numel, weights))), WIDENED_ELEMENTS):
        part = [average[number] for number in bucket]
        widened = [torch.empty_like(tensor) for tensor in part]
        torch._foreach_copy_(widened, [weights[number] for number in bucket])
        yield part, widened
