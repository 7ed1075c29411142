"""Two detours around CPU kernels that would make small trial runs several times slower.

Neither changes what a layer computes, or the names of its tensors. GPUs need neither.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def is_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for a precision."""
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    )


def use_cpu_layers(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
        elif type(module) is nn.Conv2d:
            module.__class__ = _Conv2d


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
        return F.linear(*_widened(input, self.weight, self.bias)).to(input.dtype)


class _Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if taps := self._taps_on(input):
            # One output pixel, as in a ResNet's last stage at 32 px. The convolution would spend
            # up to 8/9 of its time on padding.
            x, weight, bias = _widened(input, self.weight[:, :, taps[0], taps[1]], self.bias)
            output = F.linear(x.flatten(1), weight.flatten(1), bias)[..., None, None]
        else:
            output = self._conv_forward(*_widened(input, self.weight, self.bias))
        return output.to(input.dtype)

    def _taps_on(self, x: Tensor) -> list[slice] | None:
        """Return the part of the kernel that covers `x`, if it does so in just one position."""
        plain = self.groups == 1 and self.dilation == (1, 1) and self.padding_mode == "zeros"
        if not plain or isinstance(self.padding, str) or x.ndim != 4:
            return None
        axes = list(zip(x.shape[2:], self.kernel_size, self.stride, self.padding, strict=True))
        if all(size + pad <= k <= size + 2 * pad < k + stride for size, k, stride, pad in axes):
            return [slice(pad, pad + size) for size, _, _, pad in axes]
        return None
