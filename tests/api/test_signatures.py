"""What `help` and `inspect.signature` show of the API. `typed_calls.py` has an editor's view."""

import inspect
import pydoc
import re

import pytest

import outrigger

STARTS = {
    "shard": "(source, out, *, kind='folder', ",
    "train": "(*, data=..., output_dir=..., pretrained=..., ",
    "finetune": "(model=..., *, data=..., output_dir=..., ",
    "load": "(model, *, device='cpu', ",
    "evaluate": "(model, train_data, val_data, *, kind='knn', ",
    "embed": "(model, data, output=None, *, overwrite=False, ",
    "predict": "(model, input, output, *, overwrite=False, ",
    "export": "(model, out, *, format=None, ",
}


@pytest.mark.parametrize("name", STARTS)
def test_help_has_a_plain_signature_and_a_line_for_each_argument(name):
    function = getattr(outrigger, name)
    signature, text = inspect.signature(function), pydoc.plain(pydoc.render_doc(function))
    assert str(signature).startswith(STARTS[name]) and len(str(signature)) < 600
    assert f"outrigger.{name}(" in text and not re.search("Annotated|Validator", text)
    described = set(re.findall(r"^ {8}(\w+)(?: \(.*?\))?: ", text, re.MULTILINE))
    assert described == signature.parameters.keys() - {"progress", "recipe"}
