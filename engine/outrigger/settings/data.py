"""Where the samples come from."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import AnyPath, AnySize, Data, Repeats, Workers
from outrigger_data.paths import full_path
from outrigger_data.storage.access import Access

DATA_HELP = "folders of images or of shards, tars, globs or brace patterns; URLs; or pipe:COMMAND"


class DataSettings(SettingsGroup):
    help_heading = "data"

    data: Data = setting(
        f"data sets: {DATA_HELP}. The run trains on their union",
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
    workers: Workers | None = setting(
        "loader processes per rank (default: the rank's share of the cores on a GPU, 1 on a CPU)",
        None,
        also=("-j",),
        may_change=True,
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


class AccessSettings(SettingsGroup):
    help_heading = "other tools' tars, and remote shards"

    image_key: str | None = setting(
        "the field that holds the image in other tools' tars, such as jpg or input.png, if a "
        "sample has several; separate alternatives with commas",
        None,
        metavar="FIELD",
        may_change=True,  # as for `data`
    )
    cache_dir: Annotated[AnyPath, AfterValidator(full_path)] | None = setting(
        "a local folder for indexes, and for copies of remote and gzipped shards and of "
        "folders of images (default: ~/.cache/outrigger for indexes, and the temporary folder for "
        "copies)",
        None,
        may_change=True,
    )
    cache_size: AnySize | None = setting(
        "the most that a machine's copies may take, as in 200GB "
        "(default: half of the disk's free space)",
        None,
        metavar="SIZE",
        may_change=True,
    )

    @property
    def access(self) -> Access:
        names = PixelSettings.model_fields if isinstance(self, PixelSettings) else ()
        flags = tuple((name, getattr(self, name)) for name in names)
        converted: Any = {"cache_dir": self.cache_dir, "cache_size": self.cache_size}
        return Access(self.image_key, pixel_flags=flags, **converted)
