"""DeepSpeed's launcher only warns of a hostfile that is not there, and goes on with one host."""

from types import SimpleNamespace

import pytest

from outrigger.runtime.distributed.environment import missing_hostfile


@pytest.mark.parametrize("flags", ["--hostfile hosts", "--hostfile=hosts", "-H hosts"])
def test_a_hostfile_that_does_not_exist_is_a_mistake(tmp_path, flags):
    words = f"python deepspeed {flags} launch/train.py".split()
    launchers = [None, SimpleNamespace(cmdline=lambda: words, cwd=lambda: tmp_path)]
    assert "--hostfile hosts does not exist" in missing_hostfile(launchers)
    (tmp_path / "hosts").touch()
    assert missing_hostfile(launchers) is None
