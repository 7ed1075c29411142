"""A supervised classifier: `--plugin classifier.py --method classifier`."""

import math
from typing import ClassVar

from torch import nn

from outrigger import plugin


class ClassifierSettings(plugin.WarmupSettings):
    defaults: ClassVar = {
        "arch": "resnet18", "batch_size": 256, "epochs": 90, "warmup_epochs": 5,
        "sync_bn": True, "optimizer": "sgd", "lr": 0.1, "weight_decay": 1e-4,
    }  # fmt: skip
    label_smoothing: float = plugin.setting("of the cross-entropy loss", 0.1, ge=0, lt=1)


class Logits(plugin.Network):
    def forward(self, views):
        return self.projector(self.features(views[0])).float()


@plugin.register_method("classifier")
class Classifier(plugin.Method):
    Settings = ClassifierSettings
    supervision = "labels"

    @classmethod
    def build(cls, settings):
        encoder = plugin.student_encoder(settings)
        return cls(settings, Logits(encoder, nn.Linear(encoder.width, len(settings.class_names))))

    @staticmethod
    def views(settings):
        return (plugin.View(settings.cropsize, (settings.crop_min or 0.08, 1)),)

    def rates(self, step, length):
        peak, warmup = self.settings.scaled_lr, self.settings.warmup_epochs * length.steps_per_epoch
        if step < warmup:
            return plugin.Rates(peak * (step + 1) / math.ceil(warmup), self.settings.momentum)
        lr = plugin.half_cosine(peak, 0, (step - warmup) / (length.steps - warmup))
        return plugin.Rates(lr, self.settings.momentum)

    def student_losses(self, logits, targets, micro):
        """The mean is over all rows, labelled or not, so that it is the same on any ranks."""
        losses = nn.functional.cross_entropy(
            logits,
            micro.labels,
            ignore_index=-1,
            reduction="none",
            label_smoothing=self.settings.label_smoothing,
        )
        return plugin.Losses(losses.mean(), score=(logits.argmax(1) == micro.labels).float().mean())

    def chance_loss(self):
        return math.log(len(self.settings.class_names))

    def allows_micro_batch(self, size):
        return True
