"""`outrigger predict`: a fine-tuned model's labels or masks for new images."""

import sys

from outrigger.api.predicting import PredictOptions, write_predictions
from outrigger.cli.flags import Command
from outrigger_data.escaping import escaped


def main(argv: list[str]) -> int:
    written = write_predictions(Command("predict", PredictOptions, "model", "input").parse(argv))
    what = ("mask" if written.path.is_dir() else "row") + "s" * (written.count > 1)
    print(escaped(f"wrote {written.path}: {written.count:,} {what}"))
    if written.skipped:
        print(f"error: inputs skipped, as listed above: {len(written.skipped):,}", file=sys.stderr)
    return 1 if written.skipped else 0
