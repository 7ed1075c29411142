"""`outrigger embed`: write an encoder's features of a data set."""

from outrigger.api.evaluating import EmbedOptions, write_embeddings
from outrigger.cli.eval import print_once
from outrigger.cli.flags import Command
from outrigger.settings.fields import setting
from outrigger.settings.value_types import LocalPath


class EmbedToFile(EmbedOptions):
    """Write each image's features, key, label and original path, for numpy.load.

    outrigger embed runs/a --data shards/val --output features.npz
    """

    output: LocalPath = setting("the NumPy archive to write", metavar="FILE.npz")


def main(argv: list[str]) -> None:
    print_once(run(parse(argv)))


def parse(argv: list[str]) -> EmbedToFile:
    return Command("embed", EmbedToFile, "model").parse(argv)


def run(options: EmbedToFile) -> str:
    written = write_embeddings(options, options.output)
    left_out = "; corrupt samples left out: {corrupt:,}" * bool(written["corrupt"])
    text = ("{samples:,} x {width:,} features" + left_out).format(**written)
    return f"wrote {options.output}: {text}"
