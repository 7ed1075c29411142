"""Weights that were trained on some bands, in a run on others."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
from torch import nn

from outrigger import plugin
from outrigger.methods.base import student_encoder
from outrigger.methods.registry import METHODS
from outrigger.models.encoders import build_encoder, freeze_stem
from outrigger.models.input_bands import selection_for_frozen
from outrigger.models.network import Network
from outrigger.models.pretrained.loading import load_model, load_pretrained
from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Measurement
from support.weight_samples import (
    moco_networks,
    pixel_format,
    trained,
    write_run,
    write_timm_folder,
)

SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
BANDS = pixel_format()


def network(arch="test_resnet", pixels=None, **model_args):
    return trained(Network(build_encoder(arch, 32, pixels=pixels, model_args=model_args)))


def views(channels=13):
    return 255 * torch.rand(2, 32, 32, channels, generator=torch.Generator().manual_seed(0))


def assert_close(one, other):
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


def settings_of(method, pixels, **values):
    settings = METHODS[method].Settings(data="none", output_dir="none", cropsize=32, **values)
    settings._pixel_format = pixels
    return settings


@pytest.mark.parametrize(
    ("arch", "arguments", "pixels"),
    [
        ("test_vit", {}, BANDS),
        ("test_resnet", {}, BANDS),
        ("swin_tiny", SWIN, BANDS),
        ("torchvision:squeezenet1_1", {}, BANDS),
        ("test_vit", {}, BANDS.keeping((2, 3, 4))),
        ("test_vit", {}, pixel_format(2, (1, 2, 1))),
        ("test_resnet", {}, pixel_format(1, None)),
    ],
)
def test_step_0_computes_what_the_rgb_model_does(tmp_path, arch, arguments, pixels):
    rgb = [network(arch, **arguments) for _ in range(2)]
    for one in rgb:
        one.normalise_by((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
    wide = [network(arch, pixels, **arguments) for _ in range(2)]
    load_pretrained(str(write_run(tmp_path, *rgb)), arch, *wide)
    view = views(pixels.channels)
    for ours, theirs in zip(wide, rgb, strict=True):
        assert_close(ours.features(view), theirs.features(view[..., pixels.rgb_channels]))
        assert ours.spec.pixel_format == pixels


def test_further_bands_have_the_datas_normalisation_and_get_gradients(tmp_path):
    run, student = str(write_run(tmp_path, network("test_vit"))), network("test_vit", BANDS)
    assert (student.spec.mean, student.spec.std) == (BANDS.mean, BANDS.std)
    load_pretrained(run, "test_vit", student, None)
    assert student.spec.mean == (0.3, 0.406, 0.456, 0.485, *BANDS.mean[4:])
    student.features(views())[:, 0].sum().backward()
    assert student.encoder.patch_embed.proj.weight.grad.abs().sum(dim=(0, 2, 3)).all()

    load_pretrained(run, "test_vit", student, None, mean=[0.1, 0.2, 0.3], std=[0.5] * 3)
    assert student.spec.mean[:5] == (0.3, 0.3, 0.2, 0.1, BANDS.mean[4])
    assert student.spec.std == (0.5,) * 13
    with pytest.raises(UserError, match="--mean has 2 values, and the model has 13 input"):
        student.normalise_by([0.1, 0.2], None)


def test_weights_with_these_bands_load_as_they_are(tmp_path):
    own = network(pixels=BANDS)
    outside = write_timm_folder(tmp_path / "timm", "test_resnet", in_chans=13)
    bare = trained(timm.create_model("resnet18", in_chans=13, num_classes=0))
    torch.save(bare.state_dict(), file := tmp_path / "bare.pth")
    outside.reset_classifier(0)
    for source, arch, module, flags in [
        (write_run(tmp_path / "run", own), "test_resnet", own.encoder, {}),
        (tmp_path / "timm", "test_resnet", outside, {}),
        (file, "resnet18", bare, {"mean": [0.0] * 3, "std": [1.0] * 3}),
    ]:
        student = network(arch, replace(BANDS, rgb=None))
        load_pretrained(str(source), arch, student, None, **flags)
        torch.testing.assert_close(student.encoder.state_dict(), module.state_dict())
        with pytest.raises(UserError, match="takes 13 bands, and the data has 4 bands"):
            load_pretrained(str(source), arch, network(arch, pixel_format(4)), None, **flags)
    with pytest.raises(UserError, match="how its 13 input channels were normalised; add --mean"):
        load_model(str(file))


def test_what_would_ignore_bands_or_spoil_the_weights_is_refused(tmp_path):
    run = str(write_run(tmp_path / "run", network()))
    with pytest.raises(UserError, match="takes RGB, and --data has 13 bands; add --rgb"):
        load_pretrained(run, "test_resnet", network(pixels=pixel_format(rgb=None)), None)
    freeze_stem(encoder := build_encoder("test_resnet", 32, pixels=BANDS))
    with pytest.raises(UserError, match=r"the 10 bands .* would never be used"):
        load_pretrained(run, "test_resnet", Network(encoder), None)
    run = str(write_run(tmp_path / "standardised", network("test_nfnet")))
    with pytest.raises(UserError, match="cannot be given further bands"):
        load_pretrained(run, "test_nfnet", network("test_nfnet", BANDS), None)


@pytest.mark.parametrize("method", ["seed", "distill"])
def test_a_frozen_rgb_teacher_sees_its_three_bands(tmp_path, method):
    source = str(write_run(tmp_path, *moco_networks()))
    rgb, wide = (
        METHODS[method].build(settings_of(method, pixels, arch="test_vit", distill=source))
        for pixels in (None, BANDS)
    )
    assert wide.student.spec.channels == wide.teacher.view_channels == 13
    expected = rgb.teacher([views()[..., [3, 2, 1]]])
    assert_close(wide.teacher([views()]), expected)
    assert_close(torch.compile(wide.teacher, backend="eager")([views()]), expected)
    with torch.device("meta"):
        shapes = METHODS[method].build(settings_of(method, BANDS, arch="test_vit", distill=source))
        assert shapes.teacher([torch.empty(2, 32, 32, 13)])[0].is_meta


def test_a_frozen_teacher_sees_its_own_bands_in_its_own_ranges():
    own = replace(BANDS.keeping((8, 2, 11, 4)), range=((500, 2000), (101, 900), *[(200, 3000)] * 2))
    teacher = network(pixels=own)
    values = (16 * views()[0]).numpy()
    values[:4] = float("nan")
    plain = copy.deepcopy(teacher)
    teacher.select_bands(selection_for_frozen(teacher.spec, BANDS, "the teacher"))
    ours, theirs = (torch.tensor(one.levels(Measurement(values)))[None] for one in (BANDS, own))
    assert_close(teacher.normalised(ours), plain.normalised(theirs))

    narrow = replace(BANDS, range=((600, 3000),) * 13)
    for other in (narrow, replace(BANDS, scale="image", range=None)):
        with pytest.raises(UserError, match=r"cannot be made of this run's views.*--range-from"):
            selection_for_frozen(teacher.spec, other, "the teacher")
    with pytest.raises(UserError, match="takes bands 8 2 11 4 of 13, and the data has 8-bit RGB"):
        selection_for_frozen(teacher.spec, None, "the teacher")


def test_a_plugins_encoder_is_widened_or_refused():
    @plugin.register_encoder("bands_by_convolution")
    def convolution():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    @plugin.register_encoder("bands_by_matrix")
    def matrix():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))

    encoder = student_encoder(settings_of("mocov3", BANDS, arch="bands_by_convolution"))
    assert encoder.module[0].in_channels == 13 and encoder.spec.pixel_format == BANDS
    with pytest.raises(UserError, match=r"cannot take 32 px images of 13 bands .* --bands"):
        student_encoder(settings_of("mocov3", BANDS, arch="bands_by_matrix"))
