"""Training with `--compile`, and seeing what was compiled. Runs inside a rank."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from support.small_runs import train


@contextmanager
def expecting_no_fallback():
    from outrigger.runtime import compiler

    def settle(self, real=compiler.Compiler._settle):
        assert self._problem is None, self._problem
        real(self)

    def compare(*arguments, real=compiler._compare):
        compared.append(-compiler.graphs_compiled())
        problem = real(*arguments)
        compared.append(compiler.graphs_compiled())
        return problem

    compared, before = [], compiler.graphs_compiled()
    with (
        mock.patch.object(compiler.Compiler, "_settle", settle),
        mock.patch.object(compiler, "_compare", compare),
    ):
        yield
    assert compiler.graphs_compiled() - before == sum(compared), "a graph was not compared"


def train_compiled(values, backend="aot_eager", falls_back=False, work=train):
    """Return how many graphs each step compiled.

    `aot_eager` traces and differentiates as ever, but without the minutes of a C++ compiler.
    """
    from outrigger.runtime.compiler import graphs_compiled
    from outrigger.training.trainer import Trainer

    counts = []

    def step(trainer, number, views, real=Trainer.step):
        before = graphs_compiled()
        outcome = real(trainer, number, views)
        counts.append(graphs_compiled() - before)
        return outcome

    def with_backend(function, options, real=torch.compile, **more):
        return real(function, **more | ({"backend": backend} if backend else {"options": options}))

    torch.compiler.reset()
    with (
        mock.patch.object(torch, "compile", with_backend),
        nullcontext() if falls_back else expecting_no_fallback(),
        mock.patch.object(Trainer, "step", step),
    ):
        work(values | {"compile": True})
    return counts
