"""Millions of paths or keys in one buffer, in a third of the memory of a list of strings."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any


class PackedStrings(Sequence[str]):
    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text, self._ends = bytearray(), array("Q", [0])
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self._text += string.encode("utf-8", "surrogatepass")  # a file name may not be UTF-8
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: Any) -> Any:
        start, end = self._ends[number], self._ends[number + 1]
        return self._text[start:end].decode("utf-8", "surrogatepass")
