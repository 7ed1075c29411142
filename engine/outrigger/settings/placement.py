"""The devices, ZeRO, mixed precision, and other trades of memory for throughput."""

from typing import Annotated, Literal

from outrigger.settings.command_options import DEVICE_HELP, Device
from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import DS_CONFIGS, LowerCase, Source


class PlacementSettings(SettingsGroup):
    help_heading = "hardware and DeepSpeed"

    device: Device = setting(DEVICE_HELP, "auto", may_change=True)
    ds_config: Source = setting(
        f"a DeepSpeed JSON file, or one of {', '.join(DS_CONFIGS)}",
        "zero1",
        also=("--deepspeed-config",),
        may_change=True,
    )
    precision: Annotated[Literal["auto", "fp16", "bf16", "fp32"], LowerCase] = setting(
        "auto is the DeepSpeed file's; else on a GPU fp16, or bf16 for weights that overflow it; "
        "on a CPU bf16 if it has that, else fp32",
        "auto",
        may_change=True,
    )
    teacher_placement: Annotated[Literal["device", "sharded", "host"], LowerCase] = setting(
        "an EMA teacher's fp32 weights: on the devices and partitioned as the master weights are, "
        "sharded at ZeRO-0 too, or sharded in the hosts' memory",
        "device",
        may_change=True,
        former="device",
    )
    activation_checkpointing: bool = setting(
        "recompute the encoder's activations to save memory", False, may_change=True
    )
    compile: bool | None = setting(
        "compile blocks, heads and losses with torch.compile (default: on a GPU, not on a CPU)",
        None,
        may_change=True,
    )
