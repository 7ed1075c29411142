"""Taking the student's parameters as they reach the device, before DeepSpeed starts."""

import copy
from typing import Any

import deepspeed
import torch
from torch import Tensor

from outrigger.models.network import Network
from outrigger.models.parameter_groups import Regroup, parameter_groups
from outrigger.runtime.zero.accumulation import with_fp32_sums
from outrigger.runtime.zero.config.placement import Placement
from outrigger.runtime.zero.deepspeed_setup import refusals, set_up_deepspeed
from outrigger.runtime.zero.partitions import own_shard
from outrigger.settings.definitions import Settings


class Handover:
    def __init__(
        self, student: Network, settings: Settings, placement: Placement, regroup: Regroup
    ) -> None:
        set_up_deepspeed()
        self.student, self.settings, self.placement = student, settings, placement
        self.config = copy.deepcopy(with_fp32_sums(placement))
        names = {parameter: name for name, parameter in student.named_parameters()}
        # Before any parameter is partitioned, since their shapes decide.
        groups = parameter_groups(student, settings, regroup)
        self.groups = {names[parameter]: group for parameter, group in groups.items()}
        self.exact: dict[str, Tensor] = {}
        """On the host, the fp32 values of those that train: in stage 3, this rank's shards."""
        self.constants: dict[str, Tensor] = {}
        """And those of the frozen parameters, and of buffers that were rounded."""
        self._parameters = set(names.values())
        self._first: Any = None

    def take(self, names: list[str], whole: Tensor) -> None:
        """Stage 3 partitions each parameter as it arrives."""
        is_partitioned = self.placement.stage == 3
        if names[0] in self.groups:
            kept = own_shard(whole) if is_partitioned else whole
            self.exact[names[0]] = kept.to("cpu", copy=is_partitioned)
        else:
            self.constants |= dict.fromkeys(names, whole.to("cpu", copy=True))
        if not (is_partitioned and names[0] in self._parameters):
            return
        parameter = self.student.get_parameter(names[0])
        with refusals(self.settings.ds_config):
            if self._first is None:
                self._first, alone = parameter, torch.nn.ParameterList([parameter])
                deepspeed.init_distributed()
                deepspeed.zero.Init(alone, config_dict_or_path=self.config, dtype=parameter.dtype)
            else:
                self._first.convert_to_zero_parameters(param_list=[parameter])
