"""Where the samples come from."""

from typing import Annotated, Self

from pydantic import ByteSize, model_validator

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import Data, FullPath, Repeats, up_to
from outrigger_data.limits import MOST_PROCESSES
from outrigger_data.storage.access import HELP


class DataSettings(SettingsGroup):
    data: Data = setting(
        "data sets: folders, tars, globs or brace patterns; URLs; or pipe:COMMAND. "
        "The run trains on their union",
        also=("--dataroot",),
        may_change=True,  # the contents are compared instead of the paths
        repr=False,
    )
    data_repeats: Repeats | None = setting(
        "how often an epoch holds each --data: 9 oversamples it, and 0.1 takes another tenth "
        "each epoch",
        None,
        several="R",
        former=None,
    )
    image_key: str | None = setting(HELP["image_key"], None, may_change=True)  # as for `data`
    cache_dir: FullPath | None = setting(HELP["cache_dir"], None, may_change=True)
    cache_size: ByteSize | None = setting(HELP["cache_size"], None, may_change=True, gt=0)
    workers: Annotated[int | None, up_to(MOST_PROCESSES)] = setting(
        "loader processes per rank (default: the rank's share of the cores on a GPU, 1 on a CPU)",
        None,
        also=("-j",),
        may_change=True,
        ge=0,
    )

    @model_validator(mode="after")
    def _repeats_each_set(self) -> Self:
        if (repeats := self.data_repeats) and len(repeats) != len(self.data):
            raise ValueError(
                f"--data names {len(self.data)} and --data-repeats has {len(repeats)}; give one "
                "number for each, and put a pattern in quotes so that it counts as one"
            )
        if repeats and set(repeats) == {1}:  # the same run as without the flag
            vars(self)["data_repeats"] = None
        return self
