"""When `launch/train.sbatch` requeues, with scripts in the place of SLURM's commands."""

import os
import subprocess

import pytest

from support.paths import TESTS

SCONTROL = 'if [ "$1" = show ]; then cat job; else echo "$@" >> asked; fi'
RUNNING = "JobId=7\n   JobState=RUNNING Reason=None\n   PreemptEligibleTime=2030-01-01T00:00:00 "
PREEMPT = "sed -i s/PreemptTime=None/PreemptTime=2030-01-01T01:00:00/ job"
TIME_IS_UP = "kill -USR1 $PPID; until [ -e signalled ]; do sleep 0.01; done"


@pytest.mark.parametrize(
    ("srun", "preempt_time", "requeues", "status"),
    [
        ("true", "None", False, 0),
        ("exit 3", "None", False, 3),
        (TIME_IS_UP, "None", True, 0),
        (f"{TIME_IS_UP}; exit 3", "None", False, 3),
        (PREEMPT, "None", True, 0),  # only the ranks get the SIGTERM
        (f"{PREEMPT}; kill -TERM $PPID; sleep 0.1", "None", True, 0),
        (f"{PREEMPT}; exit 143", "None", True, 143),  # they had not started
        (f"{PREEMPT}; sed -i s/RUNNING/COMPLETING/ job", "None", False, 0),  # SLURM requeues it
        ("sed -i s/RUNNING/CANCELLED/ job; kill -TERM $PPID; sleep 0.1", "None", False, 0),
        ("true", "2030-01-01T00:30:00", False, 0),  # that of an earlier start
    ],
)
def test_a_job_is_requeued_if_it_was_interrupted(tmp_path, srun, preempt_time, requeues, status):
    for name, script in {"srun": srun, "scontrol": SCONTROL, "scancel": "touch signalled"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "job").write_text(f"{RUNNING}PreemptTime={preempt_time}\n")
    (tmp_path / "asked").touch()
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    command = ["bash", TESTS.parent / "launch/train.sbatch"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, timeout=20)
    assert ((tmp_path / "asked").read_text(), done.returncode) == ("requeue 7\n" * requeues, status)
