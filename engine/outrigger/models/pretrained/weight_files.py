"""Downloading other people's weight files, and reading them without running their code."""

import argparse
import base64
import fcntl
import hashlib
import http.client
import re
import shutil
import urllib.request
import warnings
from pathlib import Path, PosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import without_secrets

Tensors = dict[str, Tensor]

TIMEOUT_SECONDS = 30
WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "teacher")
SETTINGS = ("args", "config", "cfg", "hyper_parameters", "pretrained_cfg")
OWN_KEY = "outrigger"
"""In the metadata of an export's weight file: JSON, as under this key of its `config.json`."""

# Plain data that training scripts save beside their weights. Building these runs no code.
SCALAR = np.float64(0).__reduce__()[0]
HARMLESS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    (PosixPath, "pathlib.PosixPath"),  # its name up to Python 3.12
    (SCALAR, "numpy.core.multiarray.scalar"),
    (SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int64")),
]


def read_file(path: Path, name: str) -> tuple[Tensors, dict[str, Any]]:
    """Return a file's tensors, and the training arguments and metadata saved beside them."""
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"  # a length, then JSON
    try:
        with torch.serialization.safe_globals(HARMLESS), warnings.catch_warnings(action="ignore"):
            stored = (
                load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            )
    except Exception as error:  # a damaged pickle can raise nearly anything
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{name} holds an object of {code[1]}, and loading that would run its code; if "
                "you trust the file, load it in Python and save the state dict alone"
            ) from error
        raise UserError(
            f"{name} is not a PyTorch or safetensors file, or is incomplete; fetch it again"
        ) from error
    stored = stored if isinstance(stored, dict) else {}
    state: Any = next((stored[k] for k in WRAPPERS if isinstance(stored.get(k), dict)), stored)
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise UserError(
            f"{name} has no tensors at its top level, or under {', '.join(WRAPPERS)}; its "
            f"entries are {list(stored)[:12]}; save the state dict that you mean on its own"
        )
    if is_safetensors:
        with safe_open(path, "pt") as file:
            return tensors, file.metadata() or {}
    beside = dict(stored)
    for key, value in reversed(stored.items()):
        if isinstance(value, argparse.Namespace) or (key in SETTINGS and isinstance(value, dict)):
            beside |= value if isinstance(value, dict) else vars(value)
    return tensors, beside | {OWN_KEY: getattr(state, "_metadata", {}).get(OWN_KEY)}


def stated_normalisation(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the `mean` and `std` among a file's training arguments, from 0 to 1, if both are."""
    try:
        values = (torch.as_tensor(arguments[name], dtype=torch.float64) for name in ("mean", "std"))
        both = torch.stack([one.flatten().expand(3) for one in values])
    except (KeyError, RuntimeError, TypeError, ValueError):
        return {}
    both /= 255 if both.max() > 1 else 1
    is_sound = both.min() >= 0 and both.max() <= 1 and both[1].all()
    return dict(zip(("mean", "std"), map(tuple, both.tolist()), strict=True)) if is_sound else {}


def download(url: str) -> Path:
    """Return the copy of `url` in PyTorch's hub cache. Of a machine's ranks, one fetches it."""
    name = without_secrets(url)
    ending = re.sub(r"[^\w.-]", "_", name.rpartition("/")[2])[-80:]
    folder = Path(torch.hub.get_dir()) / "checkpoints"
    path = folder / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{ending}"
    if path.exists():  # before the lock, so that a filled cache may be read-only
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with Path(f"{path}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = Path(f"{path}.partial")
            try:
                fetch(url, partial)
                read_file(partial, name)  # a login page must not stay in the cache
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path


def fetch(url: str, path: Path) -> None:
    try:
        parts = urlsplit(url)
        account, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(parts._replace(netloc=host).geturl())
        if account:
            token = base64.b64encode(unquote(account).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        with (
            urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply,
            path.open("wb") as file,
        ):
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise OSError(f"the connection closed {reply.length} bytes early")
    except OSError as error:
        raise UserError(
            f"cannot download {without_secrets(url)} to {path.parent}: {error}"
        ) from None
    except (ValueError, http.client.HTTPException) as error:  # their messages quote the URL
        raise UserError(f"cannot download {without_secrets(url)}: {type(error).__name__}") from None
