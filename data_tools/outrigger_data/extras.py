"""Optional dependencies: the extras that only some commands need."""

from importlib.util import find_spec

from outrigger_data.errors import UserError

PACKAGES = {
    "transformers": ("transformers",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "wandb": ("wandb",),
    "mlflow": ("mlflow",),
}


def require(extra: str, user: str) -> None:
    """`user` is what needs it, for the message."""
    if missing := " ".join(name for name in PACKAGES[extra] if find_spec(name) is None):
        raise UserError(
            f"{user} needs the extra [{extra}], which is not installed; run `pip install {missing}`"
        )
