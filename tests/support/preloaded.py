"""What `jobs.py` forks its ranks from: a process that has paid for the imports once."""

import os
import sys

from outrigger.runtime.launch.imports import importing

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}

with importing():  # a fork's garbage collector would otherwise copy each page that it visits
    import pytest  # noqa: F401
    import timm  # noqa: F401

    from outrigger.runtime.distributed import logs

    terminal, sys.stdout = sys.stdout, logs._Chatter()  # as in a rank when it imports DeepSpeed
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (the first engine would)

    import outrigger.cli.train
    import outrigger.training.run  # noqa: F401

    sys.stdout = terminal
