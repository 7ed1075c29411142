"""Detours around CPU kernels that would make small trial runs several times slower.

None changes what a layer computes, or the names of its tensors. GPUs need none.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.models.packed_blocks import PackedBlock, PackedEvaBlock
from outrigger.runtime.layers.cpu_attention import attention

_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()  # asked once, since the compiler cannot trace it


def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a precision."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _HAS_BF16)


def use_cpu_layers(network: nn.Module) -> None:
    from timm.models.swin_transformer import SwinTransformerBlock

    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
        elif type(module) is nn.Conv2d:
            module.__class__ = _Conv2d
        elif _HAS_BF16 and isinstance(module, PackedBlock | PackedEvaBlock):
            module.attend = attention
        elif isinstance(module, SwinTransformerBlock) and module.attn_mask is not None:
            # timm masks with -100, whose exponential is denormal, and slow in every later product.
            module.attn_mask = module.attn_mask.sign() * 200


def _widened(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Half-precision hardware sums its products in fp32 and rounds the result.

    The fp32 kernels give just that, and far faster than PyTorch's emulation.
    """
    if is_native(x.dtype):
        return x, weight, bias
    return x.float(), weight.float(), bias if bias is None else bias.float()


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if is_native(input.dtype):
            return F.linear(input, self.weight, self.bias)
        return _WidenedLinear.apply(input, self.weight, self.bias)


class _WidenedLinear(torch.autograd.Function):
    """Autograd would keep each widened weight, and so a whole fp32 model on every ZeRO-3 rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(*_widened(x, weight, bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = upstream.float().reshape(-1, upstream.shape[-1])
        return (
            (rows @ weight.float()).to(x.dtype).view(x.shape) if wanted[0] else None,
            (rows.T @ x.float().reshape(-1, x.shape[-1])).to(x.dtype) if wanted[1] else None,
            rows.sum(dim=0).to(x.dtype) if wanted[2] else None,
        )


class _Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if self._has_tiny_output(input):
            output = self._as_matrix_product(input)
        elif torch.is_grad_enabled() and (
            self.groups == self.in_channels > 1 or 1 in input.shape[-2:]
        ):
            # Even with native bf16, a depthwise convolution's gradients are far faster in fp32.
            # And on a strided input of one pixel, oneDNN's bf16 weight gradient holds stale memory.
            bias = self.bias if self.bias is None else self.bias.float()
            output = self._conv_forward(input.float(), self.weight.float(), bias)
        else:
            output = self._conv_forward(*_widened(input, self.weight, self.bias))
        return output.to(input.dtype)

    def _axes(self, x: Tensor) -> list[tuple[Any, ...]]:
        return list(zip(x.shape[2:], self.kernel_size, self.stride, self.padding, strict=True))

    def _has_tiny_output(self, x: Tensor) -> bool:
        """At most 2 × 2, as in a ResNet's last stage at 64 px.

        There the convolution's weight gradient runs at an eighth of a matrix product's speed.
        """
        plain = self.groups == 1 and self.dilation == (1, 1) and self.padding_mode == "zeros"
        if not plain or isinstance(self.padding, str) or x.ndim != 4:
            return False
        return all(k <= size + 2 * pad < k + 2 * stride for size, k, stride, pad in self._axes(x))

    def _as_matrix_product(self, x: Tensor) -> Tensor:
        axes, weight = self._axes(x), self.weight
        if all(size + pad <= k and size + 2 * pad < k + stride for size, k, stride, pad in axes):
            # One output pixel: up to 8/9 of the kernel would meet only padding.
            rows, columns = (slice(pad, pad + size) for size, _, _, pad in axes)
            patches, weight = x[:, None, None], weight[:, :, rows, columns]
        else:
            (_, height, down, top), (_, width, across, left) = axes
            padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
            patches = padded.unfold(1, height, down).unfold(2, width, across)
        products = F.linear(*_widened(patches.flatten(3), weight.flatten(1), self.bias))
        return products.permute(0, 3, 1, 2)
