"""`outrigger tune`: from the flags of `train` to the fastest DeepSpeed file that fits."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any

from outrigger.cli.tune_flags import parse


def main(argv: list[str]) -> int:
    request, facts = parse(argv), dict[str, Any]()
    try:
        # DeepSpeed binds its logger to `sys.stdout` on import.
        with redirect_stdout(sys.stderr) if request.options.as_json else nullcontext():
            from outrigger.cli.tune_session import tune  # imports torch and DeepSpeed

            tune(request, facts)
    finally:
        if request.options.as_json and facts:
            print(json.dumps(facts))
    return 0
