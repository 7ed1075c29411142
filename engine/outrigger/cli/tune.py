"""`outrigger tune`: from the flags of `train` to the fastest DeepSpeed file that fits."""

from outrigger.cli.tune_flags import parse


def main(argv: list[str]) -> int:
    request = parse(argv)
    from outrigger.cli.tune_session import tune  # imports torch and DeepSpeed

    return tune(request)
