"""Making sure that all ranks run the same layers, where each layer is a collective.

Under ZeRO-3 or SyncBN, ranks that took different paths would hang, or mix different layers. In the
first pass they compare each layer before they enter it. From then on each rank needs only to
compare its path with that first one, so a rank that strays stops before it can do harm.
"""

import zlib
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from outrigger.models.network import Network
from outrigger.runtime import compiler
from outrigger.runtime.distributed import collectives
from outrigger.runtime.layers.batch_norm import BatchNorm, spans_ranks
from outrigger.runtime.zero.unused_parameters import will_get_gradient
from outrigger_data.errors import UserError

END = "the end of the pass"


class Lockstep:
    def __init__(self, network: Network, layers: Mapping[str, nn.Module], remedy: str) -> None:
        self._remedy = remedy
        self._path: list[str] = []
        self._place: int | None = None
        """None outside the forward pass, as when activations are recomputed."""
        self._is_agreed = False
        self._used: list[bool] | None = None
        self._trained = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self._is_compiled = False
        blocks = [one for one in network.modules() if compiler.is_compiled(one)]
        inner = {layer for block in blocks for layer in block.modules() if layer is not block}
        for name, layer in layers.items():  # ahead of DeepSpeed's hooks, which gather
            enter = self._enter_within_block if layer in inner else self._enter
            layer.register_forward_pre_hook(partial(enter, name), prepend=True)
        network.register_forward_pre_hook(self._begin, prepend=True)
        network.register_forward_hook(self._end, prepend=True)

    def check_gradients(self) -> None:
        """Call this at the start of a backward pass: a layer may use a parameter on some ranks."""
        with torch.enable_grad():
            used = [will_get_gradient(get_gradient_edge(p).node) for p in self._trained.values()]
        if self._used is None:
            everyones = collectives.all_gather_objects(used)
            self._used = next((theirs for theirs in everyones if theirs != used), used)
        if used != self._used:
            pairs = zip(self._trained, used, self._used, strict=True)
            name = next(name for name, now, before in pairs if now != before)
            raise self._refusal(f"{name} gets a gradient only at times")

    def _begin(self, *_: object) -> None:
        self._place = 0
        if self._is_compiled != compiler.is_on():  # which all ranks change together
            self._is_compiled, self._is_agreed, self._path = compiler.is_on(), False, []

    def _end(self, *_: object) -> None:
        self._enter(END)
        self._place, self._is_agreed = None, True

    def _enter_within_block(self, name: str, *_: object) -> None:
        """A block that compiles has one path."""
        if not (torch.compiler.is_compiling() or self._is_compiled):
            self._enter(name)

    def _enter(self, name: str, *_: object) -> None:
        if self._place is None:
            return
        if not self._is_agreed:
            mark = torch.tensor([zlib.crc32(name.encode())], device=collectives.device())
            if len(set(collectives.all_gather(mark).flatten().tolist())) > 1:
                names = sorted(set(collectives.all_gather_objects(name)))
                raise self._refusal(f"one rank has reached {names[0]} and another {names[1]}")
            self._path.append(name)
        elif name != (expected := self._path[self._place]):
            raise self._refusal(f"it has reached {name} where it first ran {expected}")
        self._place += 1

    def _refusal(self, sign: str) -> UserError:
        return UserError(
            f"the encoder does not run the same layers on every rank and at every step ({sign}); "
            f"{self._remedy}"
        )


def keep_in_lockstep(network: Network, gathers_weights: bool) -> Callable[[], None]:
    """Watch `network` if it needs that. Return what to call at the start of a backward pass."""
    layers = {name: layer for name, layer in network.named_modules() if name}
    if gathers_weights and collectives.world_size() > 1:
        remedy = "ZeRO-3 needs that, so use --ds-config zero2"
        return Lockstep(network, layers, remedy).check_gradients
    if spans_ranks(network.encoder):
        units = {
            n: m for n, m in layers.items() if isinstance(m, BatchNorm) or compiler.is_compiled(m)
        }
        norms = {name: unit for name, unit in units.items() if spans_ranks(unit)}
        Lockstep(network, norms, "SyncBN needs that, so use --no-sync-bn")
    return lambda: None
