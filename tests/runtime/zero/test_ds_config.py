"""The recipe owns the mathematics, and the DeepSpeed file the placement."""

import json
import re

import pytest
import torch

from outrigger import main
from outrigger.api.training import check_before_start
from outrigger.data.batch_layout import BatchLayout
from outrigger.runtime.zero.config.placement import place
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from support.harness import CONFIGS


@pytest.fixture
def placed(tmp_path):
    def placed(config, device="cuda", ranks=8, **values):
        if not isinstance(config, str):
            text = config if isinstance(config, bytes) else json.dumps(config).encode()
            (tmp_path / "ds.json").write_bytes(text)
            config = str(tmp_path / "ds.json")
        values = {"batch_size": 64, "grad_accum": 2} | values
        settings = resolve({"data": "d", "output_dir": "o", "ds_config": config, **values})
        placed.settings = settings
        return place(settings, ranks, torch.device(device))

    return placed


@pytest.mark.parametrize("name", CONFIGS)
def test_a_named_config_is_what_its_name_says_and_never_clips(placed, name):
    placement = placed(name)
    assert (placement.stage, placement.offloads) == (int(name[4]), "offload" in name)
    assert placement.layout == BatchLayout(per_rank=8, micro_batches=2, ranks=8)
    assert placement.config["gradient_clipping"] == 0
    assert "auto" not in json.dumps(placement.config)


def test_a_micro_batch_in_the_file_re_splits_the_effective_batch(placed):
    placement = placed({"train_micro_batch_size_per_gpu": 2, "train_batch_size": "AUTO"})
    assert placement.layout == BatchLayout(per_rank=2, micro_batches=8, ranks=8)
    assert placement.config["train_batch_size"] == 128


def test_what_deepspeed_was_given_can_be_given_again(placed):
    first = placed("zero3_offload", clip_grad=3.0)
    assert placed(first.config, clip_grad=3.0) == first


def test_an_optimizer_section_that_agrees_is_accepted(placed):
    section = {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": 1e-8}}
    assert "optimizer" not in placed({"optimizer": section}, optimizer="adamw").config


def test_comments_a_bom_and_trailing_commas_change_nothing(placed):
    typed = b'\xef\xbb\xbf{\r\n // fast\r\n "zero_optimization": {"stage": 2,},\r\n}\r\n'
    assert placed(typed) == placed({"zero_optimization": {"stage": 2}})


@pytest.mark.parametrize(
    ("config", "asked", "device", "native", "expected"),
    [
        ({}, "auto", "cuda", False, "fp16"),
        ({}, "auto", "cpu", True, "bf16"),
        ({}, "auto", "cpu", False, "fp32"),
        ({"bf16": {"enabled": True}}, "auto", "cuda", False, "bf16"),
        ({"bfloat16": {"enabled": True}}, "auto", "cuda", False, "bf16"),
        ({"fp16": {"enabled": False}}, "auto", "cuda", False, "fp32"),
        ({"fp16": {"enabled": "auto"}}, "bf16", "cuda", False, "bf16"),
    ],
)
def test_precision_is_the_flags_then_the_files_then_the_devices(
    placed, monkeypatch, config, asked, device, native, expected
):
    monkeypatch.setattr("outrigger.runtime.layers.cpu_layers._HAS_BF16", native)
    placement = placed(config, device, precision=asked)
    assert placement.precision == expected
    for half in ("fp16", "bf16"):
        assert placement.config[half]["enabled"] == (half == expected)


@pytest.mark.parametrize(
    ("config", "values", "message"),
    [
        ("zero2", {"batch_size": 100}, "100 does not divide among 8 ranks; use 96 or 104"),
        ("zero9", {}, "neither a file nor one of zero0, zero1"),
        ({"gradient_clipping": 0.5}, {}, "gradient_clipping 0.5, but --clip-grad is 0.0"),
        (
            {"train_batch_size": 64},
            {},
            "train_batch_size 64, but --batch-size × --grad-accum is 128",
        ),
        ({"gradient_accumulation_steps": 4}, {}, "steps 4, but the batch calls for --grad-accum 2"),
        ({"train_micro_batch_size_per_gpu": 3}, {}, "per_gpu 3, but on 8 ranks that does not"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, "true, but --precision is bf16"),
        ({"optimizer": {"type": "Lamb"}}, {}, "lamb, which Outrigger lacks; choose one with"),
        ({"optimizer": {"params": {"lr": -1}}}, {}, "ds.json is -1, but it should be greater"),
        ({"gradient_allreduce_op": "sum"}, {}, "gradients are averaged"),
        (
            {"zero_optimization": {"offload_optimizer": {"device": "cpu", "super_offload": True}}},
            {},
            "super_offload to True, but it needs DeepSpeed's own Adam",
        ),
        *(
            (
                {"zero_optimization": {f"zero_quantized_{what}": True}},
                {},
                "keep the run's precision",
            )
            for what in ("weights", "nontrainable_weights", "gradients")
        ),
        (
            {"zero_optimization": {"stage3_module_granularity_threshold": 1000}},
            {},
            "stage3_module_granularity_threshold to 1000, but",
        ),
        ({"communication_data_type": "FP16"}, {"precision": "bf16"}, "would underflow"),
        ({"zero_optimisation": {"stage": 3}}, {}, "did you mean zero_optimization?"),
        (b'{"fp16": {}, "fp16": {}}', {}, "has the key 'fp16' twice"),
        (b"\n", {}, "is not a DeepSpeed config"),
        ({"train_micro_batch_size_per_gpu": "8"}, {}, "write a positive whole number"),
        (b'{"fp16": {', {}, "is not valid JSON"),
    ],
)
def test_a_contradiction_names_both_sides(placed, config, values, message):
    with pytest.raises(UserError, match=re.escape(message)):
        placed(config, **values)


def test_all_conflicts_are_named_at_once_before_a_rank_starts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    config = {"gradient_clipping": 1.0, "train_batch_size": 7, "amp": {"enabled": True}}
    (file := tmp_path / "ds.json").write_text(json.dumps(config))
    assert main(["train", "--data", "d", "--output-dir", tmp_path / "o", "--ds-config", file]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "3 conflicts" in line and all(key in line for key in config)


ADAMW = {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.8, 0.95], "weight_decay": "auto"}}


@pytest.mark.parametrize(
    ("section", "flags", "expected", "note"),
    [
        ({"type": "AdamW"}, {}, ("adamw", 1.5e-4 / 2, 0.1, 0.9), "taken: optimizer adamw"),
        (ADAMW, {}, ("adamw", 1e-3, 0.1, 0.8), "overridden: beta2 0.95 (always 0.999)"),
        (ADAMW, {"lr": 0.2}, ("adamw", 0.1, 0.1, 0.8), "lr 0.001 (by --lr: 0.1)"),
        (ADAMW, {"optimizer": "sgd"}, ("sgd", 0.015, 1e-4, 0.9), "adamw (by --optimizer: sgd)"),
        ({"type": "Lamb"}, {"optimizer": "lars"}, ("lars", 0.3, 1e-6, 0.9), "overridden"),
    ],
)
def test_a_files_optimizer_is_a_default_and_its_scheduler_is_ignored(
    placed, section, flags, expected, note
):
    placement = placed({"optimizer": section, "scheduler": {"type": "WarmupLR"}}, **flags)
    settings, notes = placed.settings, "; ".join(placement.notes)
    assert (
        settings.optimizer,
        settings.scaled_lr,
        settings.weight_decay,
        settings.momentum,
    ) == expected
    assert note in notes and "scheduler WarmupLR (by the method's schedule)" in notes
    assert not {"optimizer", "scheduler"} & placement.config.keys()


def test_a_file_that_only_restates_the_optimizer_leaves_a_paused_run_resumable(placed):
    placed({})
    plain = placed.settings.mathematics()
    placed({"optimizer": {"type": "LARS", "params": {"lr": 0.3, "momentum": 0.9}}})
    assert placed.settings.mathematics() == plain


def test_a_files_wandb_becomes_ours_and_a_missing_tracker_gets_its_install_command(
    placed, monkeypatch
):
    assert "wandb" not in placed({"wandb": {"enabled": True}}).config
    assert placed.settings.report_to == ["wandb"]
    monkeypatch.setattr("outrigger_data.extras.find_spec", lambda package: None)
    with pytest.raises(UserError, match="not installed; run `pip install wandb`"):
        check_before_start(placed.settings, 1)


def test_the_older_name_of_offload_is_known_as_offload(placed):
    assert placed({"zero_optimization": {"stage": 2, "cpu_offload": True}}).offloads
