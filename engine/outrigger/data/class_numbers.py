"""Each data set numbers its own classes. This maps its labels and masks to one list, by name."""

import numpy as np

from outrigger.data.dataset import Dataset
from outrigger_data.errors import UserError
from outrigger_data.images.stored_masks import decode_classes
from outrigger_data.shards.shard_sets import renumbering


class ClassNumbers:
    """A result is a place in `classes`. No label and an ignored pixel, both -1, stay -1."""

    def __init__(self, data: Dataset, classes: list[str]) -> None:
        self._data = data
        self._tables = [np.array([*renumbering(one, classes), -1], np.int32) for one in data.sets]

    def label(self, position: int, stored: int) -> int:
        return int(self._renumbered(position, np.array(stored)))

    def mask(self, position: int, encoded: bytes) -> np.ndarray:
        """Return int32 `(height, width)`."""
        return self._renumbered(position, decode_classes(encoded))

    def _renumbered(self, position: int, stored: np.ndarray) -> np.ndarray:
        table = self._tables[self._data.set_number(position)]
        if stored.max() >= (named := len(table) - 1):
            raise UserError(
                f"{self._data.name(position)} has the class {stored.max()}, but the index names "
                f"{named} classes; shard the images again"
            )
        return table[stored]
