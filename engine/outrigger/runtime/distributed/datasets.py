"""Opening and fetching data on all of a job's ranks together."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from outrigger.data.dataset import Dataset
from outrigger.runtime.distributed import collectives, stop_requests, watchdog
from outrigger_data.shards.opening import Sources
from outrigger_data.shards.work_sharing import RankGroup
from outrigger_data.storage.access import Access
from outrigger_data.storage.retrying import heartbeat


def open_on_ranks(
    sources: Sources, access: Access, repeats: Sequence[float] | None = None
) -> Dataset:
    """The ranks share the indexing and the checks, and all meet any mistake. A collective."""
    group = RankGroup(
        collectives.rank(),
        collectives.world_size(),
        collectives.all_gather_objects,
        collectives.own_cores(),
        len(collectives.host_ranks()),
        min(collectives.host_ranks()),
    )
    with stop_requests.signals_as_interrupts():
        data = Dataset(sources, access, group, repeats=repeats)
    data.check_files()
    return data


@contextmanager
def downloads_as_progress(timeout: float) -> Iterator[None]:
    """Tell every rank's watchdog when bytes reach any rank: a step may wait for whole shards."""
    done, store = threading.Event(), collectives.store()

    def relay() -> None:
        own, everyones = heartbeat(), 0
        with suppress(
            collectives.LostContact
        ):  # a lost store is reported by those who need it more
            while not done.wait(timeout / 8):
                before, own = own, heartbeat()
                if (total := store.add("downloads", int(own != before))) > everyones:
                    everyones = total
                    watchdog.note_progress()

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)
