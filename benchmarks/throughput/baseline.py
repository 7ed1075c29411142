"""MoCo v3, SemCL and SEED in plain PyTorch, written as their authors' programs are.

DDP, autocast with a gradient scaler, PyTorch's default optimizers and memory layout, and a pass for
each view. Only the starting modules and the settings come from Outrigger, so that both train the
same model.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from outrigger.methods.base import Method
from outrigger.models.encoder_spec import EncoderSpec


def from_all_ranks(keys: Tensor) -> Tensor:
    parts = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, keys)
    return torch.cat(parts)


def normalised(views: Sequence[Tensor], spec: EncoderSpec) -> list[Tensor]:
    """Outrigger's uint8 views, as the baseline's loader would give them."""
    mean, std = (torch.tensor(values, device=views[0].device) for values in (spec.mean, spec.std))
    return [((view / 255 - mean) / std).permute(0, 3, 1, 2).contiguous() for view in views]


class Model(nn.Module):
    """Its forward pass takes normalised `(batch, 3, H, W)` views, and returns the loss."""

    def __init__(self, method: Method[Any], dtype: torch.dtype) -> None:
        super().__init__()
        student, teacher = copy.deepcopy((method.student, method.teacher))
        self.student = nn.Sequential(student.encoder, student.projector, student.predictor)
        self.teacher = nn.Sequential(teacher.encoder, teacher.projector).requires_grad_(False)
        self.student.train()
        self.teacher.train(method.settings.method != "seed")
        self.settings, self.dtype = method.settings, dtype

    def embed(self, network: nn.Module, view: Tensor) -> Tensor:
        with torch.autocast(view.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return F.normalize(network(view).float(), dim=1)

    def queries_and_keys(self, views: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        momentum = self.settings.moco_m
        with torch.no_grad():
            pairs = zip(self.teacher.parameters(), self.student[:2].parameters(), strict=True)
            for average, weight in pairs:
                average.mul_(momentum).add_(weight, alpha=1 - momentum)
            keys = [self.embed(self.teacher, view) for view in views]
        return [self.embed(self.student, view) for view in views], keys


class MoCoV3(Model):
    def forward(self, views: Sequence[Tensor]) -> Tensor:
        queries, keys = self.queries_and_keys(views)
        rows, temperature = len(views[0]), self.settings.moco_t
        own = torch.arange(rows, device=views[0].device) + rows * dist.get_rank()
        return sum(
            2 * temperature * F.cross_entropy(q @ from_all_ranks(k).T / temperature, own)
            for q, k in zip(queries, reversed(keys), strict=True)
        )


class SemCL(Model):
    def forward(self, views: Sequence[Tensor]) -> Tensor:
        queries, keys = self.queries_and_keys(views)
        first = torch.zeros(len(views[0]), dtype=torch.long, device=views[0].device)
        loss = 0
        for side, other in ((0, 3), (3, 0)):
            for i in range(3):
                candidates = torch.stack([keys[side + (i + 1) % 3], *keys[other : other + 3]], 1)
                logits = (queries[side + i][:, None] * candidates).sum(2) / self.settings.moco_t
                loss = loss + F.cross_entropy(logits, first)
        return loss


class Seed(Model):
    def __init__(self, method: Method[Any], dtype: torch.dtype) -> None:
        super().__init__(method, dtype)
        self.register_buffer("queue", method.state["queue"].clone())
        self.oldest = 0

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        (view,) = views
        with torch.no_grad():
            key = self.embed(self.teacher, view)
        query, queue = self.embed(self.student, view), self.queue.clone()

        def similarities(embedding: Tensor) -> Tensor:
            return torch.cat([(embedding * key).sum(1, keepdim=True), embedding @ queue.T], 1)

        target = F.softmax(similarities(key) / self.settings.distill_t, dim=1)
        loss = F.cross_entropy(similarities(query) / self.settings.temp, target)
        keys = from_all_ranks(key)
        self.queue[self.oldest : self.oldest + len(keys)] = keys  # the batch divides the queue
        self.oldest = (self.oldest + len(keys)) % len(queue)
        return loss


class Lars(torch.optim.SGD):
    def __init__(self, parameters: Any, lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(parameters, lr, momentum)
        self.decay = weight_decay

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for weight in self.param_groups[0]["params"]:
            if weight.ndim > 1:
                step = weight.grad.add_(weight, alpha=self.decay)
                # Not `norm`, whose CPU kernel is off by 1e-3 on the heads' largest matrix.
                size, length = weight.square().sum().sqrt(), step.square().sum().sqrt()
                step.mul_(torch.where((size > 0) & (length > 0), 0.001 * size / length, 1.0))
        super().step()


class Baseline:
    """Trains a copy of the method's networks, at a constant learning rate."""

    def __init__(
        self, method: Method[Any], dtype: torch.dtype, device: torch.device, compiles: bool
    ) -> None:
        settings, self.device = method.settings, device
        kind = {"mocov3": MoCoV3, "semcl": SemCL, "seed": Seed}[settings.method]
        self.model = kind(method, dtype).to(device, memory_format=torch.contiguous_format)
        if settings.sync_bn and dist.get_world_size() > 1:
            self.model = nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        if compiles:
            for network in (self.model.student, self.model.teacher):
                network.compile(dynamic=False)
        self.parallel = DistributedDataParallel(self.model, broadcast_buffers=False)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        rates = {"lr": settings.scaled_lr, "weight_decay": settings.weight_decay}
        if settings.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(trained, **rates)
        else:
            optimizer = Lars if settings.optimizer == "lars" else torch.optim.SGD
            self.optimizer = optimizer(trained, momentum=0.9, **rates)

    def train(self, batches: Iterator[Sequence[Tensor]], steps: int) -> float:
        """Return this rank's last loss."""
        for _ in range(steps):
            loss = self.parallel(
                [view.to(self.device, non_blocking=True) for view in next(batches)]
            )
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            logged = loss.item()
        return logged
