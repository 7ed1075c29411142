"""SemCL's pairs in their compact form, and crops that must hold the object."""

from dataclasses import replace

import numpy as np
import pytest

from outrigger.cli.main import main
from outrigger.data.dataset import Dataset
from outrigger.data.rendering import render
from outrigger.methods.registry import default_views
from support.harness import Result
from support.mask_samples import turned
from support.shard_samples import encoded, noise, put
from support.small_runs import METHODS, SMALL, train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each photo has one small object in a corner."""
    folder, mask = tmp_path_factory.mktemp("pairs"), np.zeros((120, 200), np.uint8)
    mask[:40, :60] = 1
    for number in range(12):
        put(folder / f"images/{number}.jpg", turned(noise(number, (200, 120)), 6, "JPEG"))
        put(folder / f"masks/{number}.png", encoded(mask))
    for form in ("--no-compact", "--compact"):
        assert main(["shard", "masks", str(folder), str(folder / form[2:]), form]) == 0
    return folder


@pytest.mark.parametrize("share", [0, 0.2])
def test_both_forms_give_the_same_pixels(folder, share):
    views = [replace(view, _object_share=share) for view in default_views("semcl", 8)]
    both = Dataset([folder / "no-compact", folder / "compact"])
    for position in range(12):
        whole, compact = (render(both.read(position + n).sides(), views, position) for n in (0, 12))
        assert np.array_equal(whole, compact)
    assert both.tars[1].size < both.tars[0].size / 2


def test_a_crop_is_drawn_again_only_if_it_holds_too_little(folder):
    sides = Dataset([folder / "compact"]).read(0).sides()
    plain = [replace(view, blur_p=0) for view in default_views("semcl", 32)]
    holding = [replace(view, _object_share=0.2) for view in plain]
    before, after = (np.array([render(sides, v, n) for n in range(60)]) for v in (plain, holding))
    black_before, black_after = (~views.any(axis=(2, 3, 4)) for views in (before, after))
    assert black_before[:, :3].mean() > 0.2 > 0.02 > black_after.mean()
    filled = before[:, :3].any(axis=4).mean(axis=(2, 3))
    enough = (filled > 0.25) & (filled < 0.7)
    assert enough.any() and np.array_equal(before[:, :3][enough], after[:, :3][enough])


def test_a_run_logs_its_share_of_black_anchors(ranks, folder, tmp_path):
    values = SMALL | METHODS["semcl"] | {"method": "semcl", "data": folder / "compact", "iters": 2}
    shares = []
    for size, share in ((1, 0), (2, 0), (2, 0.2)):
        out = tmp_path / f"{size}-{share}"
        ranks(size)(train, values | {"output_dir": out, "crop_object": share})
        shares.append(Result.read(out).column("black_anchors"))
    assert shares[0] == pytest.approx(shares[1]) and min(shares[0]) > 0.2 > 0.06 > max(shares[2])
