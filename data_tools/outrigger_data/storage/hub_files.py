"""`hf://` files: listed by `huggingface_hub`, and read over HTTP."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from outrigger_data.errors import UserError
from outrigger_data.storage import hub_client
from outrigger_data.storage.bucket_files import Bucket
from outrigger_data.storage.http_client import Resource
from outrigger_data.storage.stores import Chunks


class Hub(Bucket):
    """The library does not read it, since it would fetch 5 MiB beyond each range.

    It is read at the commit that its branch had at first contact, whatever is pushed later.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process reads the same commit."""
        return _pinned, (self.address, self.patience, hub_client.commits)

    def pin(self) -> None:
        self._call(lambda system, path: None)

    def matches(self) -> list[Self]:
        """The addresses keep the branch's name, under which the files' indexes are cached."""
        typed = self._call(lambda system, path: hub_client.root(system, self.address))
        at_commit = f"hf://{hub_client.commits.get(typed, typed)}/"
        return [
            replace(self, address=f"hf://{typed}/{file.address.removeprefix(at_commit)}")
            for file in super().matches()
        ]

    @property
    def server(self) -> str:
        return hub_client.server()

    def pieces(self, start: int, end: int | None) -> Chunks:
        url = self._call(lambda system, path: system.url(path))
        yield from Resource(self, url).download(start, end)

    def _system(self) -> Any:
        return hub_client.file_system(self.server)

    def _ask(self, action: Callable[..., Any], system: Any, path: str) -> Any:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            with hub_client.obeying_pauses():
                return action(system, hub_client.at_commit(system, path))
        except FileNotFoundError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                raise UserError(
                    f"{self} is in a repository that is private or does not exist; check its "
                    f"name, or {hub_client.ADVICE}"
                ) from None
            raise


def _pinned(address: str, patience: float, commits: dict[str, str]) -> Hub:
    hub_client.commits.update(commits)
    return Hub(address, patience)
