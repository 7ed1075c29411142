"""Real ranks that stay up between tests, since a start costs far more than an engine."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import wait
from pickle import dumps, loads

import pytest

TIMEOUT_SECONDS = 300


def serve(connection, environment, accelerator):
    os.environ.update(environment)
    from outrigger.runtime.distributed import logs
    from outrigger.runtime.launch import job
    from outrigger_data.errors import UserError

    if accelerator == "simulated":
        from support import simulated_gpu

        simulated_gpu.install()
    job.rendezvous("cpu" if accelerator == "cpu" else "cuda", TIMEOUT_SECONDS)
    job.take_device()
    job.connect()
    logs.start(int(environment["RANK"]))
    while True:
        function, args, kwargs = loads(connection.recv_bytes())
        try:
            answer = "value", function(*args, **kwargs)
        except UserError as error:
            answer = "mistake", error
        except BaseException:
            answer = "crash", traceback.format_exc()
        connection.send_bytes(dumps(answer))  # plain pickle copies tensors, and shares no memory


class Ranks:
    """Calling it runs a module-level function on every rank, and returns each rank's result."""

    def __init__(self, size, accelerator):
        self.size, self.accelerator = size, accelerator
        self.processes, self.connections = [], []

    def start(self):
        from outrigger.runtime.launch.launcher import free_port, rank_environment
        from support.jobs import fork

        context, port = multiprocessing.get_context("spawn"), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            environment = rank_environment(rank, self.size, port) | {"OMP_NUM_THREADS": "1"}
            if self.accelerator == "cpu":  # or tracing looks for NVIDIA's library at each operator
                environment["CUDA_VISIBLE_DEVICES"] = ""
            arguments = theirs, environment, self.accelerator
            if self.accelerator != "cuda":
                self.processes.append(fork(serve, *arguments))
            else:  # DeepSpeed chooses its accelerator when it is imported
                spawned = context.Process(target=serve, args=arguments)
                self.processes.append(spawned)
                spawned.start()
            self.connections.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []

    def __call__(self, function, *args, **kwargs):
        if not self.processes:
            self.start()
        for connection in self.connections:
            connection.send_bytes(dumps((function, args, kwargs)))
        answers = {}
        try:
            while pending := [c for c in self.connections if c not in answers]:
                # A rank that fails alone leaves the others in a collective.
                failed = any(kind != "value" for kind, _ in answers.values())
                ready = wait(pending, 5 if failed else TIMEOUT_SECONDS)
                if not ready:
                    break
                answers |= {connection: loads(connection.recv_bytes()) for connection in ready}
        finally:
            ordered = [answers[c] for c in self.connections if c in answers]
            if len(ordered) < self.size or any(kind == "crash" for kind, _ in ordered):
                self.stop()
        for kind, value in ordered:
            if kind == "crash":
                pytest.fail(value, pytrace=False)
            if kind == "mistake":
                raise value
        assert len(ordered) == self.size, "a rank hangs"
        return [value for _, value in ordered]
