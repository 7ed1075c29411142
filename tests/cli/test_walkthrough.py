"""The commands of docs/tasks/from-scratch.md, on a tiny encoder and generated images."""

import re
import runpy
import sys

import numpy as np
import torch
from PIL import Image

import outrigger
from support.jobs import in_fresh_process, on_hosts
from support.paths import ROOT

PAGE = (ROOT / "docs/tasks/from-scratch.md").read_text().replace("\\\n", "")
SMALLER = {
    "outrigger train": "-a test_resnet -b 12 --epochs 1 --warmup-epochs 0 -j 0",
    "outrigger eval": "-j 0",
    "python": "--epochs 8 --lr 0.01 -b 8 -j 0",
}


def run(line):
    program, *words = line.split()
    if program == "outrigger":
        assert outrigger.main(words) == 0
    else:
        sys.argv = words
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def test_the_walkthrough_ends_with_a_classifier_that_has_learnt(tmp_path):
    random = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 5)):
        for name, tint in (("blue", (0, 0, 150)), ("red", (150, 0, 0))):
            (folder := tmp_path / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 100, (32, 32, 3)) + tint
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")

    for line in re.findall(r"^(?:outrigger|python) .*", PAGE, re.MULTILINE):
        flags = "".join(more for start, more in SMALLER.items() if line.startswith(start))
        in_fresh_process(tmp_path, on_hosts(1) if flags else [{}], run, f"{line} {flags}")

    assert (tmp_path / "views.png").is_file()
    assert (tmp_path / "output").read_text().splitlines()[-1] == "epoch 8: top-1 100.0%"
    assert torch.load(tmp_path / "classifier.pt")["classes"] == ["blue", "red"]
