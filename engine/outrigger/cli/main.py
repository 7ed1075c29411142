"""The `outrigger` command: picks a subcommand and turns a mistake into one line."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from outrigger import plugin_loading
from outrigger.cli.json_output import reserving_stdout
from outrigger.cli.parser import Parser, choose
from outrigger.runtime.distributed.environment import restore_visible_devices
from outrigger_data.errors import UserError
from outrigger_data.escaping import as_text, respelling

DESCRIPTION = """\
Self-supervised pretraining of image encoders, on DeepSpeed. To adapt DINOv2 to your own images,
fine-tune it on a few labels, and use the result:

  outrigger train --pretrained facebook/dinov2-small --data unlabelled/ --output-dir runs/a
  outrigger finetune runs/a --data labelled/ --output-dir runs/b
  outrigger predict runs/b new/ --output predictions.csv"""

COMMANDS = {
    "demo": "generate a small image set, pretrain on two ranks, fine-tune and predict",
    "doctor": "check the versions, GPUs and collectives, and train for a few steps",
    "shard": "turn images into WebDataset shards",
    "index": "index tars that another tool wrote, unchanged",
    "inspect": "count, verify and preview a sharded data set",
    "train": "pretrain on this machine",
    "finetune": "train a classifier or a segmenter from an encoder and labelled images",
    "predict": "classify or segment new images with a fine-tuned model",
    "tune": "find the fastest DeepSpeed config that fits a memory budget",
    "compare": "show the settings, scores and curves of several runs",
    "eval": "score an encoder by kNN, a linear probe or semantic segmentation",
    "embed": "write an encoder's features of a data set, for search or clustering",
    "export": "write a trained model for timm, torchvision, transformers or ONNX",
    "visualize": "draw an encoder's activation maps over images",
}


def installed_version() -> str:
    from importlib.metadata import version  # slow to import

    return version("outrigger-ssl")


@respelling()
def main(argv: Sequence[str | float | os.PathLike[str]] | None = None) -> int:
    """Run a command, and return its exit code."""
    words = sys.argv[1:] if argv is None else [as_text(word) for word in argv]
    # PyTorch warns of each lost connection with a page of C++ frames, which would bury our message.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    parser = Parser(prog="outrigger", description=DESCRIPTION, takes_plugins=False)
    parser.add_argument("--version", action="store_true", help="print the version")
    if words == ["--version"]:
        print(f"outrigger {installed_version()}")
        return 0
    try:
        # DeepSpeed's launcher puts this before all else. The environment says the same.
        words = words[1:] if words and words[0].startswith("--local_rank=") else words
        command = choose(parser, "command", COMMANDS, words or ["--help"])
        restore_visible_devices()  # before a plug-in can start CUDA
        as_json = "--json" in words
        with reserving_stdout() if as_json else nullcontext():
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                arguments = plugin_loading.load(words[1:])
            return importlib.import_module(f"outrigger.cli.{command}").main(arguments) or 0
    except (UserError, OSError) as error:
        print(f"error: {UserError(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
