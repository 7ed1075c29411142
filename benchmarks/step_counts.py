"""A step's kernel launches, FLOPs and bytes at a GPU's batch, counted with no GPU.

The real step runs on tensors that have only a shape. An eager operator is one kernel. A compiled
function is lowered and scheduled for an H100 by Inductor, which reports its kernels and bytes.

The times are calculated, not measured: each kernel takes the longer of its FLOPs at 600 TFLOP/s and
its bytes at 2.8 TB/s, an H100's sustained rates. Caches, the host and the update are left out.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from timing import say, table
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import compile_fx, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from outrigger.data.batch_layout import BatchLayout
from outrigger.methods.base import networks
from outrigger.methods.forward_passes import student_pass, teacher_pass
from outrigger.methods.registry import METHODS
from outrigger.methods.schedules import Length
from outrigger.methods.step import Step
from outrigger.runtime import compiler
from outrigger.runtime.parallelize import compile_blocks, join_views
from outrigger.settings.shipped_files import shipped_recipes
from outrigger.training.recipes import resolve
from outrigger.tuning import shape_tracing

FLOPS, BYTES = 600e12, 2.8e12
CASES = {  # a recipe, the images on each GPU, and the GPUs
    "DINOv2 ViT-S/14, 64 a GPU": ("dinov2_vit_small", 64, 1),
    "DINOv2 ViT-L/14, 192 on each of 16": ("dinov2_vit_large", 192, 16),
}
H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
)

Kernel = tuple[int, int]
"""Its FLOPs and its bytes."""


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.part, self.launches, self.seconds, self.flops = "losses", Counter(), Counter(), 0

    def add(self, flops: int, moved: int) -> None:
        self.flops += flops
        self.launches[self.part] += 1
        self.seconds[self.part] += max(flops / FLOPS, moved / BYTES)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs := kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, out)) if getattr(t, "is_meta", False)]
        if tensors and not (op.is_view or "empty" in op.__name__ or "_unsafe_view" in op.__name__):
            moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
            self.add(flops_of(op, args, kwargs, out), moved)
        return out


def flops_of(op: Any, args: Any, kwargs: Any, out: Any) -> int:
    formula = flop_registry.get(getattr(op, "overloadpacket", None))
    inputs = {name: value for name, value in kwargs.items() if name != "out"}
    return formula(*args, **inputs, out_val=out) if formula else 0


class CountingCompiler(compiler.Compiler):
    """Traces and partitions as a run does. A graph then counts its kernels in place of its ops."""

    def __init__(self, count: Count, is_on: bool) -> None:
        super().__init__(is_on)
        self.count = count
        self.backend = aot_autograd(
            fw_compiler=self.counted,
            bw_compiler=self.counted,
            decompositions=select_decomp_table(),
            partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
            keep_inference_input_mutations=True,
        )

    def call(self, function: Any, varying: Any, in_lockstep: bool, args: Any, kwargs: Any) -> Any:
        with _disable_current_modes(), compiler.backward_options(args[0]):
            fused = torch.compile(function, backend=self.backend, fullgraph=True, dynamic=False)
            return fused(*args, **kwargs)

    def counted(self, graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        kernels: list[Kernel] = []

        def run(inputs: list[Tensor]) -> Any:
            with _disable_current_modes():
                kernels[:] = kernels or inductors_kernels(graph, inputs)
                for kernel in kernels:
                    self.count.add(*kernel)
                return graph(*inputs)

        run._boxed_call = True
        return run

    def _settle(self) -> None:
        """There are no ranks."""


def inductors_kernels(graph: fx.GraphModule, inputs: list[Tensor]) -> list[Kernel]:
    def on_the_gpu(*tensors: Tensor) -> Any:
        class Moved(fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                return target(*tree_map_only(torch.device, lambda _: gpu, args), **moved(kwargs))

        moved = partial(tree_map_only, torch.device, lambda _: gpu)
        return Moved(graph).run(*tensors)

    gpu, mode = torch.device("cuda", 0), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with as_if_on_an_h100(), mode, V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=gpu) for t in inputs
        ]
        traced = make_fx(on_the_gpu, select_decomp_table())(*fakes)
        traced.graph.eliminate_dead_code()
        compile_fx.view_to_reshape(traced)
        compile_fx.post_grad_passes(traced, is_inference=False)
        lowering = GraphLowering(traced, fakes, shape_env=mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fakes)
            lowering.init_wrapper_code()
            nodes = scheduler.Scheduler(lowering.operations).nodes
            return [kernel for node in nodes if (kernel := kernel_of(node))]


def kernel_of(node: Any) -> Kernel | None:
    if isinstance(node, scheduler.NopKernelSchedulerNode):
        return None
    if not node.is_extern():
        return 0, node.get_read_write_buffers_sizes()
    if isinstance(node.node, torch._inductor.ir.MultiOutput):
        return None
    origin = node.node.fx_node
    call = origin.args, origin.kwargs, origin
    args, kwargs, out = fx.map_arg(call, lambda one: one.meta["val"])
    tensors = [t for t in tree_leaves((args, kwargs, out)) if isinstance(t, Tensor)]
    moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
    return flops_of(origin.target, args, kwargs, out), moved


@contextmanager
def as_if_on_an_h100() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if not torch.cuda.is_available():
            for name, value in {
                "torch.cuda.get_device_properties": H100,
                "torch.cuda.get_device_capability": (9, 0),
                "torch.cuda.current_device": 0,
                "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
                "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": H100,
                "torch._inductor.scheduler.has_triton": True,
            }.items():
                stack.enter_context(patch(name, lambda *_, value=value, **__: value))
        yield


def count_step(recipe: str, rows: int, gpus: int, compiles: bool, **values: Any) -> Count:
    values |= {"data": ["none"], "output_dir": "none", "batch_size": rows * gpus, "grad_accum": 1}
    settings, count = resolve(values, shipped_recipes()[recipe]), Count()
    with torch.device("meta"):
        method = METHODS[settings.method].build(settings)
    method.student.train()
    method.teacher.requires_grad_(False).train(not method.teacher_in_eval_mode)
    for network in networks(method).values():
        shape_tracing.as_in_a_run(network, torch.bfloat16, on_gpu=True)
        if compiles:
            compile_blocks(network, gathers_weights=False)
        join_views(network, always=compiles)
    shapes = shape_tracing.view_shapes(method)
    views = [torch.empty(rows, *shape, 3, dtype=torch.uint8, device="meta") for shape in shapes]
    step = Step(0, Length(2, 2), views, BatchLayout(rows, 1, gpus), rank=0, seed=0)

    def as_network(network: Any, *inputs: Any) -> Any:
        count.part = "networks"
        output = network(*inputs)
        count.part = "losses"
        return output

    torch.compiler.reset()
    with shape_tracing.fused_attention(True), CountingCompiler(count, compiles).step(), count:
        targets = teacher_pass(method, partial(as_network, method.teacher), step)
        student = partial(as_network, method.student)
        loss = student_pass(method, student, step.micro_batches[0], targets).total()
        count.part = "networks"  # the losses on prototypes have found their gradients already
        loss.backward()
    return count


def measure_counts() -> None:
    rows = []
    for name, case in CASES.items():
        eager, fused = (count_step(*case, compiles) for compiles in (False, True))
        columns = [
            lambda count: f"{count.launches['losses']:,}",
            lambda count: f"{count.launches['networks']:,}",
            lambda count: f"{1e3 * count.seconds['losses']:.1f}",
            lambda count: f"{1e3 * count.seconds.total():.1f}",
        ]
        figures = [f"{column(fused)} ({column(eager)})" for column in columns]
        rows.append([name, *figures, f"{1e3 * fused.flops / FLOPS:.1f}"])
    header = ["Run", "Launches in the losses", "In the networks", "ms in the losses", "ms a step"]
    method = "Compiled, with eager in brackets. The times are calculated for an H100, in bf16."
    say(table("Counted for a GPU", method, [*header, "Its matrix products alone"], rows))
