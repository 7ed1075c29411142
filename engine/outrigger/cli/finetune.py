"""`outrigger finetune`: `train`, with a MODEL to start from and a method that the data chooses."""

from outrigger.cli.parser import Parser
from outrigger.cli.train import run_command
from outrigger.methods.catalogue import FINETUNING

DESCRIPTION = """\
Fine-tune an encoder as a classifier or a segmenter, as the data has labels or masks:

  outrigger finetune facebook/dinov2-small --data labelled/ --output-dir runs/b
  outrigger predict runs/b new/ --output predictions.csv

The model and the amount of data choose the crop size, the batch, the length and the learning
rates, and the run's opening table lists them. The result is the checkpoint with the best
validation score. `deepspeed --module outrigger finetune` takes the same flags."""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outrigger finetune",
        usage="outrigger finetune MODEL --data DATA... --output-dir DIR [FLAGS]",
        description=DESCRIPTION,
    )
    parser.intermixed = True
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a run folder, checkpoint, export, weight file, or a timm or hub name",
    )
    return run_command("finetune", parser, argv, FINETUNING)
