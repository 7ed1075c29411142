"""Going on from a checkpoint, on any ranks and stage, but only with the same mathematics."""

from typing import Any

from outrigger.checkpoint import Checkpoint
from outrigger.data import order
from outrigger.data.dataset import Dataset
from outrigger.methods.base import Method
from outrigger.models.spec import EncoderSpec
from outrigger.recipes import flag
from outrigger.runtime.engine import Engine
from outrigger_data.errors import UserError
from outrigger_data.index import OFFSETS_VERSION
from outrigger_data.shard_sets import difference


def identify(method: Method[Any], data: Dataset) -> dict[str, Any]:
    """Return all that decides the course of a run."""
    return {
        **method.settings.mathematics(),
        **method.identity,
        "data_fingerprint": data.fingerprint(),
        "order_version": order.VERSION,
        "offsets_version": OFFSETS_VERSION,
    }


def check_same_run(checkpoint: Checkpoint, identity: dict[str, Any], settings: set[str]) -> None:
    before = {"sync_bn_scope": "job"} | checkpoint.manifest["identity"]  # some do not record it
    differences = [
        f"{flag(name) if name in settings else 'the ' + name.replace('_', ' ')} "
        f"was {before[name]} and is now {value}"
        for name, value in identity.items()
        if name != "shards" and before.get(name, value) != value
    ]
    if "shards" in before and before["data_fingerprint"] != identity["data_fingerprint"]:
        differences.append(difference(before["shards"], identity["shards"]))
    if differences:
        raise UserError(
            f"{checkpoint.path} is from a different run: {'; '.join(differences)}. To continue it, "
            "give its config.yaml to --config; to start anew from its weights, use --pretrained"
        )


def load_networks(checkpoint: Checkpoint, method: Method[Any]) -> None:
    """Load all but the optimizer. This comes before DeepSpeed takes the student apart."""
    networks = {"student": method.student, "teacher": method.teacher}
    for part in networks if method.teacher_moves else ["student"]:
        networks[part].load_state_dict(checkpoint.tensors(part))
        networks[part].spec = EncoderSpec.from_dict(checkpoint.manifest["encoder"])
    stored = checkpoint.tensors("method")
    for name, tensor in method.state.items():
        tensor.copy_(stored[name])


def load_optimizer(checkpoint: Checkpoint, engine: Engine) -> None:
    state = {key: checkpoint.tensors(f"optimizer.{key}") for key in engine.optimizer.state_keys}
    engine.restore(checkpoint.manifest["engine"], state)
