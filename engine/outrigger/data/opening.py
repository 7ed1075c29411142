"""Opening data on all of a job's ranks together."""

import socket

from outrigger.data.dataset import Dataset
from outrigger.runtime import collectives, job
from outrigger_data.access import Access
from outrigger_data.sources import Sources
from outrigger_data.team import Team


def open_on_ranks(sources: Sources, access: Access) -> Dataset:
    """The ranks share the indexing and the checks, and all meet any mistake. A collective."""
    hosts = collectives.all_gather_objects(socket.gethostname())
    team = Team(
        collectives.rank(),
        collectives.world_size(),
        collectives.all_gather_objects,
        job.cores_per_rank(),
        hosts.count(socket.gethostname()),
    )
    data = Dataset(sources, access, team)
    data.check_files()
    return data
