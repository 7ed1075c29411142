"""The CPU's stand-ins for Conv2d and Linear compute what PyTorch's do."""

import copy
import ctypes

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from timm.layers import Attention
from torch import nn
from torch.nn import functional as F

from outrigger.models.encoders import build_encoder, graph_nodes
from outrigger.models.network import Network
from outrigger.runtime.layers import cpu_attention, cpu_layers
from outrigger.runtime.layers.cpu_layers import use_cpu_layers
from outrigger.runtime.layers.mixed_precision import fuse_window_attention
from support.small_runs import register_models

small = st.integers(1, 3)


def passes(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    y.square().sum().backward()
    return y, x.grad, layer.weight.grad, layer.bias.grad


@given(st.tuples(small, small), small, small, st.integers(0, 2), st.integers(1, 2), st.booleans())
@example((1, 1), 3, 1, 1, 1, False)
@example((2, 2), 3, 1, 1, 1, False)
@example((3, 1), 3, 2, 1, 1, False)
@example((2, 2), 3, 2, 1, 1, False)
@example((2, 1), 3, 2, 1, 1, False)
@example((2, 2), 1, 2, 0, 1, False)
def test_a_convolution_has_the_same_value_and_gradients(size, kernel, stride, pad, dilation, split):
    assume(min(size) + 2 * pad > dilation * (kernel - 1))
    assume(kernel > 1 or dilation == 1)  # no model has that, and oneDNN can crash on it
    torch.manual_seed(0)
    stock = nn.Conv2d(4, 6, kernel, stride, pad, dilation, groups=1 + split)
    use_cpu_layers(ours := copy.deepcopy(stock))
    x = torch.randn(3, 4, *size).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(passes(ours, x), passes(stock, x))


def test_a_kernel_that_meets_only_padding_has_no_gradient_in_native_bf16(monkeypatch):
    monkeypatch.setattr(cpu_layers, "_HAS_BF16", True)
    use_cpu_layers(layer := nn.Conv2d(32, 32, 3, 2, 1, groups=2).bfloat16())
    ctypes.CDLL(None).mallopt(perturb := -6, 128)  # glibc now fills new memory with nonsense
    try:
        gradient = passes(layer, torch.randn(12, 32, 1, 1).bfloat16())[2]
    finally:
        ctypes.CDLL(None).mallopt(perturb, 0)
    assert gradient.any(dim=(0, 1)).nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["linear", "convolution", "depthwise"])
def test_half_precision_is_the_exact_result_rounded_once(kind, dtype):
    torch.manual_seed(0)
    groups = 4 if kind == "depthwise" else 1
    layer = (nn.Linear(5, 6) if kind == "linear" else nn.Conv2d(4, 8, 3, groups=groups)).to(dtype)
    x = torch.randn(3, 4, 5, 5).to(dtype)
    expected = copy.deepcopy(layer).double()(x.double()).to(dtype)
    use_cpu_layers(layer)
    torch.testing.assert_close(layer(x), expected)


def test_the_layers_compile_into_one_graph_in_half_precision():
    convolutions = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 6, 3)
    use_cpu_layers(layers := nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(6, 2)).bfloat16())
    x = torch.randn(3, 4, 7, 7).bfloat16()
    assert torch.equal(torch.compile(layers, fullgraph=True, backend="eager")(x), layers(x))


@pytest.mark.parametrize("block", [1, 1 << 20])
def test_attention_in_bf16_has_the_same_value_and_nearly_the_same_gradients(monkeypatch, block):
    monkeypatch.setattr(cpu_attention, "BLOCK", block)
    torch.manual_seed(0)
    stock, x = Attention(32, num_heads=4, qkv_bias=True), torch.randn(5, 19, 32)
    stock.qkv.bias.data[32:64] = 10  # as in trained ViTs, the keys have much in common
    stock.qkv.weight.data *= 3
    ours, fused = cpu_attention.attention, F.scaled_dot_product_attention
    results = []
    for attend, dtype in ((ours, torch.bfloat16), (fused, torch.bfloat16), (fused, torch.float32)):
        layer, own = copy.deepcopy(stock).bfloat16().to(dtype), x.bfloat16().to(dtype)
        heads = layer.qkv(own.requires_grad_()).view(5, 19, 3, 4, 8).permute(2, 0, 3, 1, 4)
        y = layer.proj(attend(*heads, dropout_p=0.0).transpose(1, 2).flatten(2))
        y.backward(x.to(dtype))
        results.append((y, own.grad, layer.qkv.weight.grad))
    assert torch.equal(results[0][0], results[1][0])
    assert not torch.equal(results[0][1], results[1][1])
    for found, fused, exact in zip(*results, strict=True):
        assert (found - exact).norm() < 1.5 * (fused - exact).norm()


def test_a_vit_takes_that_attention_on_a_cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(cpu_layers, "_HAS_BF16", True)
    use_cpu_layers(network := Network(build_encoder("test_vit", 32)).bfloat16())
    features = network.backbone.pooled([torch.randn(2, 3, 32, 32).bfloat16()])
    assert sum(node.name() == "_AttentionBackward" for node in graph_nodes(features.grad_fn)) == 6


def test_swins_fused_attention_and_deeper_mask_change_no_feature():
    register_models()
    network, pixels = Network(build_encoder("small_swin", 32)).eval(), torch.randn(2, 3, 32, 32)
    expected = network.requires_grad_(False).encoder(pixels)
    use_cpu_layers(network)
    fuse_window_attention(network, on_gpu=False)
    block = network.encoder.layers[0].blocks[1]
    assert block.attn.fused_attn and block.attn_mask.exp().unique().tolist() == [0, 1]
    torch.testing.assert_close(network.encoder(pixels), expected)
