"""Progress callbacks for slow work, and the inputs that it skips."""

from collections.abc import Iterable

from outrigger_data.escaping import printable
from outrigger_data.process_pool import Item


class Skip(Exception):
    """Leaves one input out. The summary counts these by `cause`."""

    def __init__(self, source: str, cause: str, detail: str) -> None:
        super().__init__(source, cause, detail)
        self.source, self.cause, self.detail = source, cause, detail

    def __str__(self) -> str:
        return printable(f"{self.source}: {self.cause}: {self.detail}")


class Observer:
    """Receives a conversion's progress and skipped inputs. This one shows nothing."""

    is_visible = False
    """Whether it shows the progress."""

    def track(self, items: Iterable[Item], total: int | None, stage: str) -> Iterable[Item]:
        return items

    def skipped(self, skip: Skip) -> None:
        pass
