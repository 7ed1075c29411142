"""`outrigger export`: write a model for timm, torchvision, transformers or ONNX."""

from outrigger.api.models import ExportOptions, write_export
from outrigger.checkpoint import verdicts
from outrigger.cli.flags import Command
from outrigger_data.escaping import escaped
from outrigger_data.terminal import narrating


def main(argv: list[str]) -> None:
    options = Command("export", ExportOptions, "model", "out").parse(argv)
    with narrating(verdicts.log):
        out = write_export(options)
    if not out.is_dir():
        use = ", a state dict without the classifier" * (out.suffix != ".onnx")
    elif (out / "head.safetensors").exists():
        use = "; `outrigger predict` takes it. Other programs get its head from --format onnx"
    elif options.format in (None, "timm") and ".eps = " not in (out / "README.md").read_text(
        "utf-8"
    ):
        use = f"; load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
    else:
        use = "; its README.md shows how to load it"
    print(escaped(f"wrote {out}{use}"))
