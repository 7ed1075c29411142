"""`outrigger visualize`: draw an encoder's activation maps or patch features."""

from argparse import BooleanOptionalAction
from functools import partial
from pathlib import Path

from outrigger.api.models import load_encoder
from outrigger.cli.export import add_model_arguments
from outrigger.cli.parser import Parser
from outrigger_data.durable_files import naming_if_full
from outrigger_data.escaping import escaped


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="outrigger visualize",
        description="Draw, over each image, the regions that make its embedding differ from a "
        "blank image's. Red is the most.",
    )
    add_model_arguments(parser)
    parser.add_argument("images", metavar="IMAGE", type=Path, nargs="+")
    parser.add_argument(
        "--output-dir",
        "--output_dir",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets STEM.cam.png for each image",
    )
    parser.add_argument(
        "--pca",
        action=BooleanOptionalAction,
        default=False,
        help="instead, draw the patch features' three principal components, as STEM.pca.png",
    )
    args = parser.parse_args(argv)

    # After parsing, so that --help is instant.
    from PIL import Image

    from outrigger.evaluation import activation_maps as maps
    from outrigger.evaluation.principal_components import component_pictures

    if not args.pca:
        maps.require_grad_cam()
    encoder = load_encoder(args.model, vars(args))  # type: ignore[arg-type]
    read = partial(maps.read_image, stored=encoder.spec.scaling)
    # A bad image is named before anything is written.
    sizes, images = [read(path).shape[1::-1] for path in args.images], map(read, args.images)
    if args.pca:
        small = zip(component_pictures(encoder, images), sizes, strict=True)
        pictures = (picture.resize(size, Image.Resampling.NEAREST) for picture, size in small)
    else:
        drawer = maps.ActivationMaps(encoder)
        pictures = (Image.fromarray(maps.overlay(image, drawer.heat(image))) for image in images)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    outs = maps.output_paths(args.images, args.output_dir, "pca" if args.pca else "cam")
    for path, picture, out in zip(args.images, pictures, outs, strict=True):
        with naming_if_full(out):
            picture.save(out)
        print(escaped(f"{path} -> {out}"))
