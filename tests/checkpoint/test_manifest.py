"""An edit to `checkpoint.json` is noticed, unless it changes no result."""

import codecs
import json
import shutil

import pytest

from outrigger.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, manifest_bytes
from support.paths import TESTS


@pytest.fixture
def earlier(tmp_path):
    """A checkpoint of a release that wrote no checksum of the manifest."""
    return shutil.copytree(TESTS / "stored/v1/paused/seed/checkpoints/step-2", tmp_path / "step-2")


@pytest.fixture
def folder(earlier):
    (earlier / MANIFEST).write_bytes(manifest_bytes(Checkpoint.open(earlier).manifest))
    return earlier.rename(earlier.with_name("archive"))


def replace(folder, old, new):
    text = (folder / MANIFEST).read_text()
    assert old in text
    (folder / MANIFEST).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"step": 2', '"step": 4'),
        ('"updates": 2', '"updates": 1'),
        ('"lr": 3.0', '"lr": 0.3'),
        ("0.485", "0.5"),
        ('"part": "method"', '"part": "student"'),
        ('"engine"', '"result": "teacher", "engine"'),
        ('"pretrained": null', '"pretrained": "resnet18"'),
    ],
)
def test_an_edit_is_noticed(folder, old, new):
    replace(folder, old, new)
    with pytest.raises(DamagedCheckpoint, match=r"checkpoint\.json has changed since"):
        Checkpoint.open(folder, verify=False)


def test_an_edit_that_changes_no_result_is_no_damage(folder):
    replace(folder, '"lr": 3.0', '"lr": 3')
    replace(folder, '"images"', '"/moved/images"')
    manifest = json.loads((folder / MANIFEST).read_text())
    text = json.dumps(manifest, indent="\t", sort_keys=True).replace("\n", "\r\n")
    (folder / MANIFEST).write_bytes(codecs.BOM_UTF8 + text.encode())
    assert Checkpoint.open(folder).manifest == manifest


def test_an_earlier_checkpoint_is_held_to_its_folders_name_and_its_updates(earlier):
    replace(earlier, '"step": 2', '"step": 4')
    with pytest.raises(DamagedCheckpoint, match="has step 4, unlike its folder's name"):
        Checkpoint.open(earlier)
    replace(earlier, '"step": 4', '"step": 1')
    with pytest.raises(DamagedCheckpoint, match="has changed since"):
        Checkpoint.open(earlier.rename(earlier.with_name("archive")))
