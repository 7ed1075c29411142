"""`--mean` and `--std`, from the flags to each network, the checkpoint and the export."""

import json

import pytest
import timm
import torch

import outrigger
from outrigger.methods.registry import METHODS
from outrigger.models.encoder_spec import IMAGENET_MEAN, IMAGENET_STD
from outrigger.models.pretrained.loading import load_model
from outrigger.training.recipes import resolve
from outrigger.training.starting_networks import _start
from outrigger_data.errors import UserError
from support import small_runs
from support.harness import Result
from support.labelled_sets import write_model
from support.sample_data import write_images

MEAN, STD, HALF = (0.3, 0.4, 0.1), (0.2, 0.2, 0.2), (0.5, 0.5, 0.5)
TINY = {"data": "unused", "output_dir": "unused", "arch": "test_resnet", "cropsize": 32}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Their mean and standard deviation are `HALF`."""
    write_model(folder := tmp_path_factory.mktemp("weights"))
    return str(folder)


def started(**values):
    settings = resolve(TINY | values)
    method = METHODS[settings.method].build(settings)
    return method, _start(method)


def assert_normalises_by(network, mean, std):
    assert (network.spec.mean, network.spec.std) == (mean, std)
    view, seen = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8), []
    network.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network.features(view)
    expected = (view / 255 - torch.tensor(mean)) / torch.tensor(std)
    torch.testing.assert_close(seen[0].permute(0, 2, 3, 1), expected)


@pytest.mark.parametrize(
    ("pretrained", "values", "expected", "line"),
    [
        (False, {}, (IMAGENET_MEAN, IMAGENET_STD), "random weights"),
        (False, {"mean": MEAN, "std": 0.2}, (MEAN, STD), f"mean {MEAN} and std {STD}"),
        (False, {"mean": 0}, ((0, 0, 0), IMAGENET_STD), f"std {IMAGENET_STD}"),
        (True, {}, (HALF, HALF), f"its mean {HALF}"),
        (True, {"mean": MEAN, "std": 0.2}, (MEAN, STD), f"--std {STD} replaces its {HALF}"),
        (True, {"mean": IMAGENET_MEAN}, (IMAGENET_MEAN, HALF), f"inputs use its std {HALF}"),
    ],
)
def test_flags_win_over_pretrained_weights_and_those_over_imagenet(
    weights, pretrained, values, expected, line
):
    method, start = started(moco_mlp_dim=8, pretrained=weights if pretrained else None, **values)
    assert line in start
    assert_normalises_by(method.student, *expected)
    assert_normalises_by(method.teacher, *expected)


def test_a_frozen_teacher_keeps_its_own(weights):
    method, _ = started(method="seed", distill=weights, queue=256, mean=MEAN, std=STD)
    assert_normalises_by(method.student, MEAN, STD)
    assert_normalises_by(method.teacher, HALF, HALF)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mean": [124, 116, 104]}, "divide levels by 255"),
        ({"mean": []}, "one for each channel"),
        ({"std": 0}, "--std is 0, but it should be greater than 0"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=message):
        resolve(TINY | values)


def test_they_last_through_a_resume_and_reach_evaluation_and_export(ranks, tmp_path):
    write_images(tmp_path / "shards", [24])
    common = small_runs.SMALL | small_runs.METHODS["mocov3"] | {"data": tmp_path / "shards"}

    def train(name, **values):
        own = {"output_dir": tmp_path / name, "iters": 2, "precision": "fp32", "resume": "auto"}
        ranks(1)(small_runs.train, common | own | {"mean": MEAN, "std": STD} | values)
        return Result.read(tmp_path / name)

    train("paused", stop_after=1)
    with pytest.raises(UserError, match=r"--std was \[0.2, 0.2, 0.2\] and is now None"):
        train("paused", std=None)
    small_runs.assert_identical(train("paused"), train("whole"))

    small_runs.register_models()
    spec = load_model(str(tmp_path / "paused")).spec
    assert (spec.mean, spec.std) == (MEAN, STD)
    assert outrigger.main(["export", str(tmp_path / "paused"), str(tmp_path / "export")]) == 0
    config = json.loads((tmp_path / "export/config.json").read_text())["pretrained_cfg"]
    assert (config["mean"], config["std"]) == (list(MEAN), list(STD))


def test_a_bare_file_whose_normalisation_is_ambiguous_needs_its_flags(tmp_path):
    """timm's weights for this architecture differ in theirs."""
    torch.save(timm.create_model(arch := "mobilenetv3_large_100").state_dict(), tmp_path / "w.pth")
    student = {"arch": arch, "pretrained": str(tmp_path / "w.pth"), "moco_mlp_dim": 8}
    teacher = {"method": "distill", "distill": str(tmp_path / "w.pth"), "teacher_arch": arch}
    with pytest.raises(UserError, match=r"`--mean 0\.485 0\.456 0\.406 --std"):
        started(**student)
    with pytest.raises(UserError, match=r"`--teacher-mean 0\.485"):
        started(**teacher, mean=MEAN, std=STD)
    assert_normalises_by(started(**student, mean=MEAN, std=STD)[0].student, MEAN, STD)
    method, _ = started(**teacher, teacher_mean=MEAN, teacher_std=0.2)
    assert_normalises_by(method.teacher, MEAN, STD)
    assert method.student.spec.mean == IMAGENET_MEAN
