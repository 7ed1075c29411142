"""Redacting credentials from URLs and commands, for logs, errors and run files."""

import re
from typing import Any

PIPE = "pipe:"

# A password may hold a raw slash, so an @ counts as part of the path only behind a sure host.
_SURE_HOST = r"[\w.-]+/|(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+/"
_URL = re.compile(rf"(\w://)(?:(?={_SURE_HOST})|[^?]*@|[^/]*@)?([^?#]*).*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"\w://\S*[^\s.,:;'\"`)]")
_TAR_NAME = re.compile(r"(?<=[\s/'\"])[\w.{},-]+\.(?:tar|tgz)(?:\.\w{2,3})?(?=$|[\s?'\";|])")


def without_secrets(text: str) -> str:
    """Return `text` without a URL's user, password and query.

    Any word of a command could be a secret, so only its shard's name is kept.
    """
    if command := re.match(rf"(--[\w-]+=)?{PIPE}", text):
        return " ".join([f"{command[0]}...", *_TAR_NAME.findall(text)[:1]])
    first, mark, rest = _URL.sub(r"\1\2", text).partition("://")
    return first + mark + re.sub(r"://.*@", "://", rest)  # several URLs may be joined in one word


def with_urls_redacted(message: str) -> str:
    """Apply `without_secrets` to each URL in a sentence."""
    return _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]), message)


def without_url_paths(value: Any) -> Any:
    """Return settings fit for other people to see. A share link's token is in its path."""
    if isinstance(value, dict):
        return {key: without_url_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_url_paths, value))
    if not isinstance(value, str):
        return value
    if value.startswith(PIPE):
        return f"{PIPE}..."
    return re.sub(r"(?s)(\w://[^/]*)/.+", r"\1/...", without_secrets(value))
