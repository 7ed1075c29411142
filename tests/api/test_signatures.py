"""What `help`, `inspect.signature` and an editor show of the API."""

import inspect
import pydoc
import re

import pytest
from mypy import api as mypy

import outrigger
from support.paths import ROOT

STARTS = {
    "shard": "(source, out, *, kind='folder', ",
    "train": "(*, data=..., output_dir=..., pretrained=..., ",
    "load": "(model, *, device='cpu', ",
    "evaluate": "(model, train_data, val_data, *, kind='knn', ",
    "embed": "(model, data, output=None, *, overwrite=False, ",
    "export": "(model, out, *, format=None, ",
}
SCRIPT = """
import outrigger
shards = outrigger.shard("images", "shards", val_share=0.1, val_out="val", max_size="1GB")
run = outrigger.train(data=shards, output_dir="a", epochs=2, warmup_epochs=0)
encoder = outrigger.load(run, device="cpu", mean=0.5)
reveal_type(run)
reveal_type(encoder.preprocess("a.png"))
reveal_type(outrigger.evaluate(encoder, shards, [shards], kind="linear", lr=0.1, cache_dir="c"))
reveal_type(outrigger.embed(run, shards, "a.npz", batch_size=8))
reveal_type(outrigger.export(run, "a.onnx", format="onnx"))
outrigger.evaluate(run, shards, shards, batchsize=8)
outrigger.train(epochs="many")
"""


@pytest.mark.parametrize("name", STARTS)
def test_help_has_a_plain_signature_and_a_line_for_each_argument(name):
    function = getattr(outrigger, name)
    signature, text = inspect.signature(function), pydoc.plain(pydoc.render_doc(function))
    assert str(signature).startswith(STARTS[name]) and len(str(signature)) < 600
    assert f"outrigger.{name}(" in text and not re.search("Annotated|Validator", text)
    described = set(re.findall(r"^ {8}(\w+)(?: \(.*?\))?: ", text, re.MULTILINE))
    assert described == signature.parameters.keys() - {"progress", "recipe"}


def test_a_type_checker_sees_the_keywords_and_the_results(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(ROOT)  # for the project's settings, and the cache that `make lint` leaves
    said = mypy.run([str(script), "--follow-imports=silent"])[0]
    revealed = [name.split("[")[0].split(".")[-1] for name in re.findall('type is "(.*)"', said)]
    assert revealed == ["Run", "Tensor", "dict", "dict", "Path"], said
    typo, wrong_type = re.findall("error: (.*)", said)
    assert '"batchsize"' in typo and '"epochs"' in wrong_type
