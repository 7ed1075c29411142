"""The kinds of value that settings take: how each is spelt, checked and saved."""

import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PlainSerializer, TypeAdapter

from outrigger_data.limits import LARGEST_CROP, MOST_PROCESSES
from outrigger_data.paths import full_path, is_url, with_home
from outrigger_data.storage.data_patterns import absolute
from outrigger_data.storage.redaction import without_secrets


def up_to(most: int) -> AfterValidator:
    """Mark a setting with one of `outrigger_data.limits`."""

    def check(value: float | None) -> float | None:
        if value is not None and value > most:
            raise ValueError(f"the limit is {most:,}")
        return value

    return AfterValidator(check)


def _as_text(value: Any) -> Any:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else value


def _local(value: Any) -> Any:
    return with_home(value) if isinstance(value, str | os.PathLike) else value


def _in_bytes(value: Any) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(str(value)))
    except ValueError:
        raise ValueError("it should be a size such as 500MB or 2GiB") from None
    if size < 10_240:
        raise ValueError("that is too small; give a unit, as in 500MB")
    return size


def _from_percent(value: Any) -> Any:
    percent = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?%", str(value))
    return float(percent[1]) / 100 if percent else value


def _is_a_share(value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError("it should be a share below 1, such as 0.01 or 1%")
    return value


LocalPath = Annotated[Path, BeforeValidator(_local)]
FullPath = Annotated[LocalPath, AfterValidator(full_path)]
Size = Annotated[int, BeforeValidator(_in_bytes)]
Share = Annotated[float, BeforeValidator(_from_percent), AfterValidator(_is_a_share)]
Count = Annotated[int, Field(ge=1)]
CropSize = Annotated[Count, up_to(LARGEST_CROP)]
Workers = Annotated[int, Field(ge=0), up_to(MOST_PROCESSES)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
FromDigits = BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

if TYPE_CHECKING:  # for the API's signatures: what a caller may pass, and not what it becomes
    AnyPath = str | os.PathLike[str]
    AnySize = str | int
    Column = str | int
    Name = AnyPath
    Names = Name | Sequence[Name]
else:
    AnyPath, AnySize, Column = LocalPath, Size, str
    Name = Annotated[str, BeforeValidator(_as_text)]
    """A path, or a name or URL that `Path` would garble."""
    Names = Annotated[list[Name], OneOrMore, Field(min_length=1)]


DS_CONFIGS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
KEYWORDS = ("auto", "none", "timm", *DS_CONFIGS)
"""These keep their meaning even beside a folder of that name."""


def _full_if_local(source: str) -> str:
    if source in KEYWORDS or is_url(source):
        return source
    return str(path) if (path := full_path(source)).exists() else source


Source = Annotated[str, AfterValidator(_full_if_local), PlainSerializer(without_secrets)]
"""A name, a URL or a path.

A path is made absolute, so that `config.yaml` works from anywhere. A URL is saved without
its credentials.
"""


def _as_data(value: Any) -> Any:
    value = os.fsdecode(value) if isinstance(value, bytes) else value  # pydantic would take it
    return absolute(str(value)) if isinstance(value, str | os.PathLike | int) else value


Data = Annotated[
    list[Annotated[str, BeforeValidator(_as_data), PlainSerializer(without_secrets)]],
    OneOrMore,
    Field(min_length=1),
]
"""Paths, patterns, URLs and commands. Each is saved as a `Source` is."""


def _in_seconds(value: Any) -> Any:
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text := str(value).strip().lower()):
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    if match := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", text):
        return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)
    raise ValueError("it should be seconds, or a time such as 90m, 3.5h, 2d or 23:50:00")


Seconds = Annotated[float, BeforeValidator(_in_seconds)]


def _is_a_range(values: list[float]) -> list[float]:
    if len(values) != 2 or not 0 < values[0] <= values[1] <= 100:
        raise ValueError("it should be two numbers above 0 and up to 100, the lower one first")
    return values


def _is_a_jitter(values: list[float]) -> list[float]:
    if len(values) != 4 or min(values) < 0 or max(values) > 10 or values[3] > 0.5:
        raise ValueError(
            "it should be four numbers: brightness, contrast and saturation from 0 to 10, "
            "and hue from 0 to 0.5"
        )
    return values


def _per_channel(values: list[float]) -> list[float]:
    """Equal values stand for any number of channels, and are saved as three."""
    if not values or not all(0 <= value <= 1 for value in values):
        raise ValueError(
            "it should be one number from 0 to 1, or one for each channel; divide levels by 255"
        )
    return values * 3 if len(values) == 1 else values


def name_and_probability(word: str) -> tuple[str, float]:
    """Read one value of `--augment`."""
    match = re.fullmatch(r"(\w+)(?:=(\d+\.?\d*|\.\d+))?", word)
    if not match or (probability := float(match[2] or 1)) > 1:
        raise ValueError("it should be NAME, or NAME=P with a probability from 0 to 1")
    return match[1].lower(), probability


def _spelled_out(word: str) -> str:
    """Two spellings of one value must not look like two runs."""
    name, probability = name_and_probability(word)
    return name if probability == 1 else f"{name}={Decimal(str(probability)):f}"


Augment = Annotated[list[Annotated[str, AfterValidator(_spelled_out)]], OneOrMore]
Mean = Annotated[list[float], OneOrMore, AfterValidator(_per_channel)]
Deviation = Annotated[list[Annotated[float, Field(gt=0)]], OneOrMore, AfterValidator(_per_channel)]
Range = Annotated[list[float], OneOrMore, AfterValidator(_is_a_range)]
Jitter = Annotated[list[float], OneOrMore, AfterValidator(_is_a_jitter)]
Probabilities = Annotated[list[Annotated[float, Field(ge=0, le=1)]], OneOrMore, Field(min_length=1)]
"""One for the views that use the augmentation, or one for each view."""

Repeats = Annotated[list[Annotated[float, Field(gt=0, le=1e6)]], OneOrMore, Field(min_length=1)]
Trackers = Annotated[
    list[Annotated[Literal["wandb", "mlflow"], LowerCase]],
    OneOrMore,
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]
SettingNames = Annotated[
    list[str],
    OneOrMore,
    AfterValidator(
        lambda words: re.findall(r"[a-z]\w*", " ".join(words).lower().replace("-", "_"))
    ),
]
