"""Runs of fine-tuned models with known weights, written without training."""

import json

import torch

from outrigger.checkpoint.format import MANIFEST
from outrigger.models.encoders import build_encoder
from outrigger.models.task_networks import task_network
from outrigger.models.task_spec import TaskSpec
from support.weight_samples import trained, write_run

HEAD = {"width": 8, "cropwidth": None, "window": [32, 32], "largest_whole": 48}


def write_task_run(folder, network):
    manifest = next(write_run(folder, network).rglob(MANIFEST))
    stored = json.loads(manifest.read_text()) | {"task": network.task.to_dict()}
    manifest.write_text(json.dumps(stored))
    return folder


def random_network(kind, classes, arch="test_resnet", pixels=None, mask_values=None, **arguments):
    torch.manual_seed(0)
    task = TaskSpec(kind, list(classes), mask_values, HEAD if kind == "segmentation" else {})
    network = trained(
        task_network(build_encoder(arch, 32, pixels=pixels, model_args=arguments), task)
    )
    if kind == "classification":
        torch.nn.init.normal_(network.head.weight, std=0.3)
    return network


@torch.no_grad()
def thresholding_network(mask_values=None, pixels=None):
    """A segmenter whose second class is where the first channel is bright."""
    network = random_network("segmentation", ["dark", "bright"], "test_resnet", pixels, mask_values)
    head, spec = network.head, network.spec
    for parameter in head.parameters():
        parameter.zero_()
    head.to_stride_2[0].weight[0, 0, 1:3, 1:3] = spec.std[0] / 4
    head.to_stride_2[0].bias[0] = spec.mean[0]
    head.refinement[0].weight[0, 0, 1, 1] = head.refinement[2].weight[1, 0] = 1
    head.refinement[2].bias[0] = 0.5
    return network
