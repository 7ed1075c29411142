"""The commands of docs/tasks/from-scratch.md, on a tiny encoder and generated images."""

import csv
import re

import numpy as np
from PIL import Image

import outrigger
from support.jobs import in_fresh_process, on_hosts
from support.paths import ROOT

PAGE = (ROOT / "docs/tasks/from-scratch.md").read_text().replace("\\\n", "")
SMALLER = {
    "outrigger train": "-a test_resnet -b 12 --epochs 1 --warmup-epochs 0 -j 0",
    "outrigger eval": "-j 0",
    "outrigger finetune": "--iters 4 -j 0",
}


def run(line):
    assert outrigger.main(line.split()[1:]) == 0


def test_the_walkthrough_ends_with_right_predictions(tmp_path):
    random = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 5)):
        for name, tint in (("blue", (0, 0, 150)), ("red", (150, 0, 0))):
            (folder := tmp_path / "images" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 100, (32, 32, 3)) + tint
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")

    for line in re.findall(r"^outrigger .*", PAGE, re.MULTILINE):
        flags = "".join(more for start, more in SMALLER.items() if line.startswith(start))
        in_fresh_process(tmp_path, on_hosts(1) if flags else [{}], run, f"{line} {flags}")

    assert (tmp_path / "views.png").is_file()
    with (tmp_path / "predictions.csv").open(newline="", encoding="utf-8-sig") as lines:
        labels = [(row["source"].split("/")[-2], row["label"]) for row in csv.DictReader(lines)]
    assert sorted(labels) == [("blue", "blue")] * 5 + [("red", "red")] * 5
