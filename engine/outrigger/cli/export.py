"""`outrigger export`: write an encoder for timm, torchvision, transformers or ONNX."""

from argparse import Action, ArgumentError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from outrigger.api.models import Format, export
from outrigger.checkpoint import verdicts
from outrigger.cli.parser import Parser
from outrigger.settings.value_types import Deviation, Mean
from outrigger_data import flag_types
from outrigger_data.escaping import escaped
from outrigger_data.terminal import narrating


def add_model_arguments(parser: Parser) -> None:
    """Add MODEL, and the flags that say what its keys cannot."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, checkpoint, export, weight file, or a timm or hub name",
    )
    parser.add_argument(
        "--best",
        action=BooleanOptionalAction,
        default=False,
        help="a run's checkpoint with the best --val-data score, in place of its latest",
    )
    parser.add_argument(
        "--teacher",
        action=BooleanOptionalAction,
        help="a run's EMA teacher, or its student (default: the one that its method is run for)",
    )
    parser.add_argument("-a", "--arch", help="the architecture, where a file's keys do not show it")
    parser.add_argument(
        "--output-stride",
        "--output_stride",
        type=int,
        choices=(8, 16, 32),
        help="the dilation of a ResNet (default: the run's, or that in a file's saved arguments; "
        "else 32)",
    )
    parser.add_argument(
        "--cropsize", type=flag_types.cropsize, metavar="PX", help="default: the model's own"
    )
    for name, text in (("mean", "mean"), ("std", "standard deviation")):
        parser.add_argument(
            f"--{name}",
            action=_PerChannel,
            nargs="+",
            metavar="X",
            help=f"the {text} that inputs are normalised by, from 0 to 1: one value, or R G B "
            "(default: the model's own)",
        )


class _PerChannel(Action):
    def __call__(self, _: object, args: Namespace, values: Any, __: object = None) -> None:
        kind, least = (Mean, "from 0") if self.dest == "mean" else (Deviation, "above 0 and up")
        try:
            setattr(args, self.dest, TypeAdapter(kind).validate_python(values))
        except ValidationError:
            raise ArgumentError(
                self,
                f"{' '.join(values)} should be one or three numbers {least} to 1; "
                "divide levels by 255, and put MODEL before the flag",
            ) from None


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="outrigger export",
        description="Write an encoder, without its heads, so that it loads with no Outrigger.",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "out", metavar="OUT", type=Path, help="a new folder, FILE.onnx, or FILE.pth for torchvision"
    )
    parser.add_argument(
        "--format", choices=get_args(Format), help="default: by OUT's suffix, else timm"
    )
    parser.add_argument(
        "--feature-maps",
        action=BooleanOptionalAction,
        default=False,
        help="onnx: also give the last feature map",
    )
    parser.add_argument(
        "--overwrite", action=BooleanOptionalAction, default=False, help="replace an earlier export"
    )
    args = parser.parse_args(argv)
    with narrating(verdicts.log):
        out = export(**vars(args))
    if not out.is_dir():
        use = ", a state dict without the classifier" * (out.suffix != ".onnx")
    elif args.format in (None, "timm") and ".eps = " not in (out / "README.md").read_text("utf-8"):
        use = f"; load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
    else:
        use = "; its README.md shows how to load it"
    print(escaped(f"wrote {out}{use}"))
