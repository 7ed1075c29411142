"""Groups of options that several commands share. A command's model inherits those it takes."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import Count


def _device_name(typed: object) -> str:
    name = str(typed).strip().lower()
    return "cuda" if name == "gpu" else name


Device = Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(_device_name)]
DEVICE_HELP = "auto takes the GPUs if the machine has any, and refuses those that it cannot use"


class DeviceOption(SettingsGroup):
    device: Device = setting(DEVICE_HELP, "auto")


class RanksOption(SettingsGroup):
    ranks: Count | None = setting(
        "processes to start on this machine (default: one for each GPU, else one on the CPU)", None
    )


class JsonOption(SettingsGroup):
    as_json: bool = Field(
        default=False, description="print one JSON object", alias="json", init=False
    )


def default_workers() -> int:
    """One a core that this process may use, up to the number that one shard writer keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 32)
