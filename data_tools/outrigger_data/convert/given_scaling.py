"""The scaling that the flags ask for, or that another data set or an export has."""

import math
from collections.abc import Sequence
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.images.scaling import Scaling
from outrigger_data.json_files import parse_json
from outrigger_data.shards.index import INDEX, parsing, read_index


def given_scaling(
    bands: Sequence[int] | None,
    ends: Sequence[float] | None,
    like: Path | None,
    nodata: float | None,
) -> Scaling:
    if ends and like:
        raise UserError("--range contradicts --range-from; give one of them")
    if ends and not -math.inf < ends[0] < ends[1] < math.inf:
        raise UserError(f"--range {ends[0]:g} {ends[1]:g} should be two numbers, the lower first")
    taken = _stored_in(like) if like else Scaling(range=((ends[0], ends[1]),) * 3 if ends else None)
    nodata = taken.nodata if nodata is None else nodata
    return Scaling(tuple(bands) if bands else taken.bands, taken.range, nodata)


def _stored_in(folder: Path) -> Scaling:
    if (config := folder / "config.json").is_file() and not (folder / INDEX).exists():
        with parsing(config):
            stored = parse_json(config.read_bytes(), config)["outrigger"]["encoder"].get("scaling")
            scaling = Scaling.from_dict(stored) if stored else None
    else:
        scaling = read_index(folder).scaling
    if scaling is None:
        raise UserError(
            f"--range-from {folder} records no range, as its images had 8 bits or were sharded "
            "by a release that scaled each by itself; leave the flag out, or shard those again"
        )
    return scaling
