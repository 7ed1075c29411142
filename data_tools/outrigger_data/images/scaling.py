"""The scaling to 8 bits that older shards, and the models trained on them, have stored."""

import math
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Scaling:
    bands: tuple[int, ...] | None = None
    """Those that become red, green and blue, counted from 1."""
    range: tuple[tuple[float, float], ...] | None = None
    """For each of the three, the 16-bit or float values that become 0 and 255."""
    nodata: float | None = None

    def to_dict(self) -> dict[str, Any]:
        ends = self.range and [list(pair) for pair in self.range]
        return {"bands": self.bands and list(self.bands), "range": ends, "nodata": self.nodata}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Raises `ValueError`, `KeyError` or `TypeError` if an edit made it impossible."""
        bands, ends, nodata = stored["bands"], stored["range"], stored["nodata"]
        if bands is not None and (
            len(bands) != 3 or any(type(b) is not int or b < 1 for b in bands)
        ):
            raise ValueError(f"its bands are {bands!r}")
        if ends is not None:
            ends = tuple((float(low), float(high)) for low, high in ends)
            if len(ends) != 3 or not all(-math.inf < low < high < math.inf for low, high in ends):
                raise ValueError(f"its range is {stored['range']!r}")
        return cls(bands and tuple(bands), ends, None if nodata is None else float(nodata))

    def __str__(self) -> str:
        parts = [f"bands {' '.join(map(str, self.bands))}"] if self.bands else []
        if self.range:
            ends = self.range if len(set(self.range)) > 1 else self.range[:1]
            parts.append("range " + ", ".join(f"{low:g} to {high:g}" for low, high in ends))
        parts += [] if self.nodata is None else [f"nodata {self.nodata:g}"]
        return "; ".join(parts) or "no scaling"
