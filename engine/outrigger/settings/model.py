"""The encoder, its starting weights, and what of it is frozen."""

from typing import Annotated, Literal

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import Deviation, LowerCase, Mean, Source


class ModelSettings(SettingsGroup):
    help_heading = "the encoder"

    arch: str = setting(
        "the encoder: a timm name, or torchvision:NAME; --pretrained implies it",
        also=("-a", "-s", "--student-arch"),
    )
    pretrained: Source | None = setting(
        "starting weights: a file, a URL, a timm name, a run, an export, or `none`; "
        "`timm`, or no value, is the encoder's own timm weights. The defaults are then those "
        "that adapt them: AdamW at a low learning rate, with --freeze-bn",
        None,
        metavar="SOURCE",
        bare="timm",
        may_change=True,  # read only at the start of a run
    )
    output_stride: int | None = setting("dilate a ResNet to this stride: 8, 16 or 32", None)
    mean: Mean | None = setting(
        "the mean that inputs are normalised by, from 0 to 1: one value, or one for each channel "
        "(default: that of --pretrained; else ImageNet's for RGB, and the data's for other bands)",
        None,
        several="X",
        former=None,
    )
    std: Deviation | None = setting(
        "the standard deviation that goes with --mean", None, several="X", former=None
    )
    stop_grad_conv1: bool = setting("freeze the patch embedding or first convolution", False)
    freeze_blocks: int = setting(
        "freeze the stem and so many of the encoder's first blocks; a ResNet's are its stages",
        0,
        ge=0,
        former=0,
    )
    freeze_bn: bool = setting(
        "keep the encoder's BatchNorm statistics as they start",
        False,
        allow_change=True,
        former=False,
    )
    drop_path: float | None = setting(
        "the student's stochastic depth (default: the method's, or the architecture's own)",
        None,
        ge=0,
        lt=1,
        allow_change=True,
        former=None,
    )
    sync_bn: bool = setting("SyncBN: take BatchNorm's statistics over all ranks", allow_change=True)
    sync_bn_scope: Annotated[Literal["job", "host"], LowerCase] = setting(
        "the ranks that --sync-bn joins: all, or those of each host",
        "job",
        allow_change=True,
        former="job",
    )

    @property
    def starting_weights(self) -> str | None:
        """Where the student's weights come from, unless they are random."""
        return None if self.pretrained == "none" else self.pretrained
