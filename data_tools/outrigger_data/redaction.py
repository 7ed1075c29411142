"""Addresses as logs, errors and run files show them: with no credentials."""

import re

PIPE = "pipe:"
WITHHELD = "pipe:<withheld>"

# A password may hold a raw slash, so an @ counts as part of the path only behind a sure host.
_SURE_HOST = r"[\w.-]+/|(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+/"
_URL = re.compile(rf"(\w://)(?:(?={_SURE_HOST})|[^?]*@|[^/]*@)?([^?#]*).*", re.DOTALL)

# Any word of a command could be a secret, so only those that just name a shard are shown.
_PROGRAMS = "cat|zcat|xzcat|bzcat|zstdcat|curl|wget|aws s3 cp|gsutil cat|gcloud storage cat"
_FLAGS = r"(?: +(?:-[sSLfqO]*-?|--silent|--fail|--location|--quiet))*"
_PLACE = r"(?:\w+://)?[\w./{},~*+=-]+(?::\d+/[\w./{},~*+=-]+)?"
_PLAIN_COMMAND = re.compile(
    rf"pipe: *(?:{_PROGRAMS}|rclone cat){_FLAGS} +(['\"]?){_PLACE}\1{_FLAGS} *"
)
_TAR_NAME = re.compile(r"(?<=[\s/'\"])[\w.{},-]+\.(?:tar|tgz)(?:\.\w{2,3})?(?=$|[\s?'\";|])")


def without_secrets(text: str) -> str:
    """Return `text` without a URL's user, password and query, or a `pipe:` command's words."""
    if text.startswith(PIPE) and not _PLAIN_COMMAND.fullmatch(text):
        return " ".join([WITHHELD, *_TAR_NAME.findall(text)[:1]])
    return _URL.sub(r"\1\2", text)
