"""Whole runs under each ZeRO stage: DeepSpeed files, recomputation, freezing, other encoders."""

import json

import pytest
import torch

from support.harness import STAGES
from support.small_runs import assert_close


@pytest.mark.parametrize("stage", [2, 3])
def test_a_file_in_the_style_of_transformers_guide_trains_as_our_own_does(run, tmp_path, stage):
    offload, auto = {"device": "cpu", "pin_memory": True}, dict.fromkeys
    zero = {"stage": stage, "offload_optimizer": offload, "overlap_comm": True}
    if stage == 2:
        zero |= {
            "reduce_bucket_size": 2e6,
            "allgather_bucket_size": 2e6,
            "round_robin_gradients": True,
        }
    else:
        zero |= {"offload_param": offload, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9}
        zero |= auto(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
        zero |= {"stage3_param_persistence_threshold": "auto"}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    config = {
        **auto(("fp16", "bf16"), {"enabled": "auto"}),
        "optimizer": {"type": "AdamW", "params": auto(("lr", "betas", "eps"), "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "zero_optimization": zero,
        **auto(("train_batch_size", "gradient_clipping", "gradient_accumulation_steps"), "auto"),
    }
    (file := tmp_path / "theirs.json").write_text(json.dumps(config))
    values = {"lr": 0.01, "iters": 3, "batch_size": 6, "grad_accum": 2}
    theirs, ours = (
        run("theirs", 2, ds_config=str(file), **values),
        run("ours", optimizer="adamw", **values),
    )
    assert_close(theirs, ours)
    assert (
        "its file: taken: optimizer adamw; overridden"
        in (tmp_path / "theirs/train.log").read_text()
    )


@pytest.mark.parametrize("arch", ["small_resnet", "small_vit"])
@pytest.mark.parametrize("config", STAGES)
def test_activation_checkpointing_changes_neither_update_nor_statistics(run, config, arch):
    plain = run("plain", 2, config, arch=arch, iters=2)
    saving = run("saving", 2, config, arch=arch, iters=2, activation_checkpointing=True)
    torch.testing.assert_close(saving.tensors(), plain.tensors(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("config", STAGES)
def test_stop_grad_conv1_really_freezes(run, config):
    values = {"method": "semcl", "iters": 2, "precision": "bf16", "stop_grad_conv1": True}
    start = run("start", 1, lr=0, **values | {"iters": 1, "precision": "fp32"}).tensors()
    end = run("end", 2, config, **values).tensors()
    assert torch.equal(end["student.encoder.conv1.weight"], start["student.encoder.conv1.weight"])
    assert not torch.equal(end["student.encoder.bn1.bias"], start["student.encoder.bn1.bias"])


@pytest.mark.parametrize(
    "arch", ["small_swin", "test_efficientnet", "test_convnext", "torchvision:squeezenet1_1"]
)
def test_other_families_train_under_zero_3_in_half_precision(run, arch):
    values = {"arch": arch, "cropsize": 32, "iters": 1, "warmup_epochs": 0}
    exact = run("exact", 1, "zero0", **values)
    half = run("half", 1, "zero3", precision="bf16", activation_checkpointing=True, **values)
    assert half.column("skipped") == [False]
    assert half.column("loss") == pytest.approx(exact.column("loss"), rel=0.02)
    assert half.tensors().keys() == exact.tensors().keys()
