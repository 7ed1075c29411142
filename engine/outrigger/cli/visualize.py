"""`outrigger visualize`: draw an encoder's activation maps or patch features."""

from functools import partial

from outrigger.api.models import ModelOptions
from outrigger.cli.flags import Command
from outrigger.settings.fields import setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import LocalPath
from outrigger_data.durable_files import naming_if_full
from outrigger_data.escaping import escaped


class VisualizeOptions(PixelSettings, ModelOptions):
    """Draw an encoder's activation maps over images.

    outrigger visualize runs/a cat.jpg dog.jpg --output-dir maps/

    Red marks the regions that most make an image's embedding differ from a blank image's.
    """

    images: list[LocalPath] = setting("image files")
    output_dir: LocalPath = setting("gets STEM.cam.png for each image")
    pca: bool = setting(
        "instead, draw the patch features' three principal components, as STEM.pca.png", False
    )


def main(argv: list[str]) -> None:
    options = Command("visualize", VisualizeOptions, "model", "images").parse(argv)

    # After parsing, so that --help is instant.
    from PIL import Image

    from outrigger.evaluation import activation_maps as maps
    from outrigger.evaluation.preprocessing import read_for_model
    from outrigger.evaluation.principal_components import component_pictures

    if not options.pca:
        maps.require_grad_cam()
    encoder = options.load()
    read = partial(read_for_model, spec=encoder.spec, choices=options.pixel_choices())
    # A bad image is named before anything is written.
    sizes = [read(path).pixels.shape[1::-1] for path in options.images]
    images = map(read, options.images)
    if options.pca:
        small = zip(component_pictures(encoder, (one.pixels for one in images)), sizes, strict=True)
        pictures = (picture.resize(size, Image.Resampling.NEAREST) for picture, size in small)
    else:
        drawer = maps.ActivationMaps(encoder)
        overlays = (maps.overlay(one.picture, drawer.heat(one.pixels)) for one in images)
        pictures = (Image.fromarray(overlay) for overlay in overlays)
    options.output_dir.mkdir(parents=True, exist_ok=True)
    outs = maps.output_paths(options.images, options.output_dir, "pca" if options.pca else "cam")
    for path, picture, out in zip(options.images, pictures, outs, strict=True):
        with naming_if_full(out):
            picture.save(out)
        print(escaped(f"{path} -> {out}"))
