"""What `huggingface_hub` knows: the Hub's endpoint, the user's token, and repositories' files."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

from outrigger_data.storage import retry_after

ADVICE = "set HF_TOKEN or run `hf auth login`, as a user who may read the repository"

commits: dict[str, str] = {}
"""From `datasets/OWNER/NAME[@BRANCH]` to `datasets/OWNER/NAME@COMMIT`, as it was first seen."""

_ours = ContextVar("ours", default=False)


def server() -> str:
    from huggingface_hub import constants

    return retry_after.server_of(constants.ENDPOINT)


def token() -> str | None:
    from huggingface_hub.utils import get_token_to_send

    return get_token_to_send(None)


@cache
def file_system(server: str) -> Any:
    """It holds no connections, so forked workers keep its listings and need not ask again."""
    from huggingface_hub import HfFileSystem

    # Threads of its own would be outside `obeying_pauses`.
    return HfFileSystem(skip_instance_cache=True, max_workers=1)


def root(system: Any, path: str) -> str:
    """Return the part of `path` that names the repository and its revision."""
    place = system.resolve_path(path)
    return getattr(place, "root", None) or replace(place, path_in_repo="").unresolve()


def at_commit(system: Any, path: str) -> str:
    from huggingface_hub import HfApi

    place, typed = system.resolve_path(path), root(system, path)
    if not hasattr(place, "revision"):  # hf://buckets/ has none
        return path
    if typed not in commits:
        asked = {"repo_type": place.repo_type, "revision": place.revision, "expand": ["sha"]}
        commit = HfApi().repo_info(place.repo_id, **asked).sha
        commits.setdefault(typed, f"{typed.partition('@')[0]}@{commit}")
    return f"{commits[typed]}/{place.path_in_repo}"


@contextmanager
def obeying_pauses() -> Iterator[None]:
    """Make the library's requests from this thread raise `Paused`, as our own do.

    Left alone it sleeps in the one thread that was refused, where that looks like a stall.
    """
    from huggingface_hub import get_session

    hooks = get_session().event_hooks
    for event, hook in (("request", _before), ("response", _after)):
        if hook not in hooks[event]:
            hooks[event].append(hook)
    before = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(before)


def _before(request: Any) -> None:
    if _ours.get():
        retry_after.check(retry_after.server_of(str(request.url)))


def _after(reply: Any) -> None:
    if _ours.get():
        retry_after.obey(retry_after.server_of(str(reply.url)), reply.status_code, reply.headers)
