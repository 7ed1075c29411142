"""What a type checker sees of the API. `make lint` checks this file, and nothing runs it.

Each `type: ignore` marks a mistake that an editor must find, since mypy refuses a needless one.
"""

from pathlib import Path
from typing import Any, assert_type

from torch import Tensor

import outrigger


def as_the_docs_show() -> None:
    shards = outrigger.shard("images", "shards", val_share=0.1, val_out="val", max_size="1GB")
    assert_type(shards, outrigger.Shards)
    run = outrigger.train(data=shards, val_data=shards.val, output_dir="a", warmup_epochs=0)
    assert_type(run, outrigger.Run)
    encoder = outrigger.load(run, device="cpu", mean=0.5)
    assert_type(encoder.preprocess("a.png"), Tensor)
    score = outrigger.evaluate(encoder, shards, [shards], kind="linear", lr=0.1, cache_dir="c")
    assert_type(score, dict[str, Any])
    assert_type(outrigger.embed(run, shards, "a.npz", batch_size=8), dict[str, Any])
    assert_type(outrigger.export(run, "a.onnx", format="onnx"), Path)


def mistakes() -> None:
    outrigger.shard("images")  # type: ignore[call-arg]
    outrigger.train(epochs="many")  # type: ignore[arg-type]
    outrigger.evaluate("a", "b", "c", batchsize=8)  # type: ignore[call-arg]
    outrigger.export("a", "b", format="tf")  # type: ignore[arg-type]
