"""The settings that every method shares. Each field is a flag, a recipe key, a help and a check."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticUndefined

from outrigger.settings.device_flag import DEVICE_HELP, device_name
from outrigger.settings.value_types import (
    DS_CONFIGS,
    Augment,
    Data,
    Deviation,
    FullPath,
    Jitter,
    LowerCase,
    Mean,
    Probabilities,
    Range,
    Repeats,
    Seconds,
    SettingNames,
    Source,
    Trackers,
    up_to,
)
from outrigger_data.errors import UserError
from outrigger_data.limits import (
    LARGEST_BATCH,
    LARGEST_CROP,
    LONGEST_TIMEOUT,
    MOST_EPOCHS,
    MOST_PROCESSES,
    MOST_STEPS,
)
from outrigger_data.storage.access import HELP, Access


def setting(
    help: str,
    default: Any = PydanticUndefined,
    *,
    also: tuple[str, ...] = (),
    may_change: bool = False,
    **limits: Any,
) -> Any:
    """Declare a setting.

    `also` lists other spellings of its flag. `may_change` marks one that is no part of the
    mathematics, so that a resumed run may give it another value.
    """
    extra: dict[str, Any] = {"also": list(also), "may_change": may_change}
    return Field(default, description=help, json_schema_extra=extra, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(settings: type[BaseModel], name: str) -> dict[str, Any]:
    """Return what `setting` recorded about a field."""
    extra = settings.model_fields[name].json_schema_extra
    return extra if isinstance(extra, dict) else {"also": [], "may_change": False}


PROBABILITIES = ("jitter_p", "grey_p", "blur_p", "solarize_p", "hflip_p", "vflip_p", "rot90_p")
AUGMENTATION_SETTINGS = (
    *("cropwidth", "crop_max", "crop_ratio", "jitter", "blur_sigma", "solarize_threshold"),
    *PROBABILITIES,
    "augment",
)
"""These are laid over any method's views. With None, the method's own value stays."""

SEVERAL_VALUES = {
    "data_repeats": "R",
    "report_to": "wandb|mlflow",
    "allow_change": "SETTING",
    "crop_ratio": "RATIO",
    "jitter": "STRENGTH",
    "blur_sigma": "SIGMA",
    **dict.fromkeys(PROBABILITIES, "P"),
    "augment": "NAME[=P]",
    "mean": "X",
    "std": "X",
}
"""The settings whose flag takes several values, and what its help calls one."""

SAFE_TO_CHANGE = (
    *("epochs", "iters", "lr", "scale_lr", "warmup_epochs", "warmup_ratio", "cos", "schedule"),
    *("weight_decay", "weight_decay_end", "momentum", "clip_grad", "layer_decay", "drop_path"),
    *("head_lr_scale", "freeze_encoder_steps"),
    *("moco_m", "moco_m_cos", "teacher_momentum", "freeze_last_layer_ratio"),
    *("moco_t", "temp", "distill_t", "teacher_temp", "teacher_temp_warmup_ratio", "koleo_weight"),
    *("sync_bn", "sync_bn_scope", "freeze_bn", "crop_min", "crop_object", "blur"),
    *(name for name in AUGMENTATION_SETTINGS if name != "cropwidth"),
)
"""With `--allow-change`. None of them alters the sample order or a stored tensor's meaning."""

PLUGIN = "plugin"
"""For `--allow-change`: what a plug-in's code computes."""

OPTIMIZER_DEFAULTS = {
    "lars": {"lr": 0.6, "weight_decay": 1e-6},
    "adamw": {"lr": 1.5e-4, "weight_decay": 0.1},
    "sgd": {"lr": 0.03, "weight_decay": 1e-4},
}
"""They replace a method's own values when it runs with another optimizer than its own."""


class AdaptingLr(NamedTuple):
    """AdamW's peak learning rates in a run from pretrained weights, at a batch of 64."""

    with_batch_norm: float = 5e-5
    without_batch_norm: float = 1e-5
    """Of the encoder. A transformer's or ConvNeXt's weights are smaller, and sooner ruined."""
    new_heads: float = 1e-3
    """Until they have learnt, the encoder is bent to suit their random weights."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    defaults: ClassVar[dict[str, Any]] = {}
    """A method's values for the fields below that have no default."""
    adapting: ClassVar[dict[str, Any]] = {"weight_decay_end": None, "decay_norm_bias": False}
    """What replaces its defaults in a run from pretrained weights, besides the optimizer's values.

    With none, a run keeps the method's optimizer too, and BatchNorm's statistics move.
    """
    adapting_lr: ClassVar[AdaptingLr] = AdaptingLr()
    _chosen: dict[str, Any] = PrivateAttr(default_factory=dict)
    _from_optimizer: tuple[str, ...] = ()
    _given: frozenset[str] = frozenset()
    _model_args: dict[str, Any] = PrivateAttr(default_factory=dict)
    """What the starting weights say of the encoder's shape, beyond its name."""

    method: str = setting("the pretraining method; without it, --pretrained chooses")
    data: Data = setting(
        "data sets: folders, tars, globs or brace patterns; URLs; or pipe:COMMAND. "
        "The run trains on their union",
        also=("--dataroot",),
        may_change=True,  # the contents are compared instead of the paths
        repr=False,
    )
    data_repeats: Repeats | None = setting(
        "how often an epoch holds each --data: 9 oversamples it, and 0.1 takes another tenth "
        "each epoch",
        None,
    )
    image_key: str | None = setting(HELP["image_key"], None, may_change=True)  # as for `data`
    cache_dir: FullPath | None = setting(HELP["cache_dir"], None, may_change=True)
    cache_size: ByteSize | None = setting(HELP["cache_size"], None, may_change=True, gt=0)
    output_dir: FullPath = setting("the run folder", also=("--output",), may_change=True)
    seed: int = setting("seeds the weights, the order and the views", 0, ge=0, lt=2**63)
    workers: Annotated[int | None, up_to(MOST_PROCESSES)] = setting(
        "loader processes per rank (default: the rank's share of the cores on a GPU, 1 on a CPU)",
        None,
        also=("-j",),
        may_change=True,
        ge=0,
    )
    print_freq: int = setting(
        "steps between lines of progress", 10, also=("-p",), may_change=True, gt=0
    )
    log_keys: bool = setting("list each step's samples in metrics.jsonl", False, may_change=True)
    report_to: Trackers | None = setting(
        "also log the metrics and the settings to wandb or mlflow", None, may_change=True
    )
    profile: bool = setting(
        "write a profiler trace of a few early steps into the run folder", False, may_change=True
    )

    epochs: Annotated[int | None, up_to(MOST_EPOCHS)] = setting(
        "length of the run in epochs", None, also=("-e",), gt=0
    )
    iters: Annotated[int | None, up_to(MOST_STEPS)] = setting(
        "length of the run in updates, instead of --epochs", None, gt=0
    )
    stop_after: int | None = setting(
        "save and pause after this step; the schedule is unchanged", None, may_change=True, gt=0
    )
    time_limit: Seconds | None = setting(
        "save and pause after so long: seconds, or as in 90m, 3.5h, 2d or 23:50:00",
        None,
        may_change=True,
        gt=0,
    )
    timeout: Annotated[Seconds, up_to(LONGEST_TIMEOUT)] = setting(
        "end the job, with each rank's stack in the log, when it makes no progress for so long",
        600.0,
        may_change=True,
        ge=1,
    )
    save_every: int | None = setting(
        "steps between checkpoints (default: at an epoch's end, 5 to 30 minutes apart)",
        None,
        may_change=True,
        gt=0,
    )
    keep: int = setting("how many of the latest checkpoints to keep", 3, may_change=True, gt=0)
    resume: Source | None = setting(
        "`auto` for the run folder's latest checkpoint, if it has one; or a checkpoint or run",
        None,
        may_change=True,
    )
    allow_change: SettingNames | None = setting(
        "let a resume change these, such as epochs or lr", None, may_change=True
    )

    arch: str = setting(
        "the encoder: a timm name, or torchvision:NAME; --pretrained implies it",
        also=("-a", "-s", "--student-arch"),
    )
    pretrained: Source | None = setting(
        "starting weights: a file, a URL, a timm name, a run, an export, or `none`; "
        "with no value, the encoder's own timm weights. The defaults are then those that adapt "
        "them: AdamW at a low learning rate, with --freeze-bn",
        None,
        may_change=True,  # read only at the start of a run
    )
    output_stride: int | None = setting("dilate a ResNet to this stride: 8, 16 or 32", None)
    stop_grad_conv1: bool = setting("freeze the patch embedding or first convolution", False)
    freeze_blocks: int = setting(
        "freeze the stem and so many of the encoder's first blocks; a ResNet's are its stages",
        0,
        ge=0,
    )
    freeze_bn: bool = setting("keep the encoder's BatchNorm statistics as they start", False)
    drop_path: float | None = setting(
        "the student's stochastic depth (default: the method's, or the architecture's own)",
        None,
        ge=0,
        lt=1,
    )
    cropsize: Annotated[int, up_to(LARGEST_CROP)] = setting("side of a view, in pixels", 224, gt=0)
    cropwidth: Annotated[int | None, up_to(LARGEST_CROP)] = setting(
        "width of a rectangular view, in pixels; --cropsize is then its height", None, gt=0
    )
    crop_min: float | None = setting("smallest share of the image in a crop", None, gt=0, le=1)
    blur: bool = setting("blur views as the method does; turn off for tiny images", True)
    crop_max: float | None = setting("largest share of the image in a crop", None, gt=0, le=1)
    crop_ratio: Range | None = setting("lowest and highest width / height of a crop", None)
    jitter: Jitter | None = setting(
        "colour jitter's strengths: brightness, contrast, saturation and hue", None
    )
    jitter_p: Probabilities | None = setting(
        "probability of colour jitter. Each probability takes one value for the views that use the "
        "augmentation (all, if none does), or one for each view",
        None,
    )
    grey_p: Probabilities | None = setting("probability of conversion to greyscale", None)
    blur_p: Probabilities | None = setting("probability of Gaussian blur", None)
    blur_sigma: Range | None = setting("lowest and highest sigma of the blur, in pixels", None)
    solarize_p: Probabilities | None = setting("probability of solarization", None)
    solarize_threshold: int | None = setting(
        "solarization inverts the values from this one up", None, ge=0, le=255
    )
    hflip_p: Probabilities | None = setting("probability of a horizontal flip", None)
    vflip_p: Probabilities | None = setting("probability of a vertical flip", None)
    rot90_p: Probabilities | None = setting(
        "probability of a rotation by 0, 90, 180 or 270 degrees, each as likely", None
    )
    augment: Augment | None = setting(
        "a --plugin's augmentations, applied last and in order, each with probability P or 1", None
    )
    augment_on: Annotated[Literal["host", "device"], LowerCase] = setting(
        "where colour changes and blur run: in the loader's workers, or on the batch's device",
        "host",
        may_change=True,  # the draws are the same, and the pixels differ by rounding
    )
    mean: Mean | None = setting(
        "the mean that inputs are normalised by, from 0 to 1: one value, or R G B "
        "(default: that of --pretrained, else ImageNet's)",
        None,
    )
    std: Deviation | None = setting("the standard deviation that goes with --mean", None)
    sync_bn: bool = setting("take BatchNorm's statistics over all ranks")
    sync_bn_scope: Annotated[Literal["job", "host"], LowerCase] = setting(
        "the ranks that --sync-bn joins: all, or those of each host", "job"
    )
    activation_checkpointing: bool = setting(
        "recompute the encoder's activations to save memory", False, may_change=True
    )
    compile: bool | None = setting(
        "compile blocks, heads and losses with torch.compile (default: on a GPU, not on a CPU)",
        None,
        may_change=True,
    )

    batch_size: Annotated[int, up_to(LARGEST_BATCH)] = setting(
        "samples in a micro-batch, over all ranks",
        also=("-b",),
        may_change=True,  # the effective batch is compared instead
        gt=0,
    )
    grad_accum: int = setting("micro-batches in an update", 1, may_change=True, gt=0)
    optimizer: Annotated[Literal["lars", "adamw", "sgd"], LowerCase] = setting(
        "the optimizer; another than the method's own brings its defaults for --lr and "
        "--weight-decay"
    )
    lr: float = setting(
        "base learning rate, scaled by the effective batch / 256, or as the method says",
        also=("--learning-rate",),
        ge=0,
    )
    scale_lr: bool = setting("scale --lr by the batch; turn off to give the peak itself", True)
    weight_decay: float = setting("weight decay", also=("--wd",), ge=0)
    weight_decay_end: float | None = setting(
        "move the weight decay to this value along a half cosine", None, ge=0
    )
    decay_norm_bias: bool = setting("apply weight decay to biases and to norms' gains too", True)
    layer_decay: float = setting(
        "layer-wise learning rate decay: each block has this share of the next one's",
        1.0,
        gt=0,
        le=1,
    )
    head_lr_scale: float = setting("the heads' learning rate, as a multiple of --lr", 1.0, ge=0)
    freeze_encoder_steps: int = setting("only the heads learn in so many first steps", 0, ge=0)
    clip_grad: float = setting("clip the gradient to this norm; 0 for no clipping", 0.0, ge=0)

    device: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(device_name)] = setting(
        DEVICE_HELP, "auto", may_change=True
    )
    ds_config: Source = setting(
        f"a DeepSpeed JSON file, or one of {', '.join(DS_CONFIGS)}",
        "zero1",
        also=("--deepspeed-config",),
        may_change=True,
    )
    teacher_placement: Annotated[Literal["device", "sharded", "host"], LowerCase] = setting(
        "an EMA teacher's fp32 weights: on the devices and partitioned as the master weights are, "
        "sharded at ZeRO-0 too, or sharded in the hosts' memory",
        "device",
        may_change=True,
    )
    precision: Annotated[Literal["auto", "fp16", "bf16", "fp32"], LowerCase] = setting(
        "auto is the DeepSpeed file's; else on a GPU fp16, or bf16 for weights that overflow it; "
        "on a CPU bf16 if it has that, else fp32",
        "auto",
        may_change=True,
    )

    val_data: Data | None = setting(
        "labelled shards for a kNN score during the run; segmentation shards give dense kNN's mIoU",
        None,
        may_change=True,
        repr=False,
    )
    eval_every: int | None = setting(
        "steps between kNN scores (default: a twentieth of the run and at least an epoch; "
        "a quarter of a short run)",
        None,
        may_change=True,
        gt=0,
    )
    crop_pct: float = setting(
        "share of the short side that the kNN score's centre crop keeps",
        0.875,
        may_change=True,
        gt=0,
        le=1,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _start_from_defaults(cls, values: dict[str, Any], validate: Callable[[Any], Self]) -> Self:
        own = cls.defaults.get("optimizer")
        chosen = str(values.get("optimizer", own)).lower()
        following = OPTIMIZER_DEFAULTS.get(chosen, {}) if own and chosen != own.lower() else {}
        settings = validate(overridden(cls.defaults | following, values))
        settings._from_optimizer = tuple(name for name in following if name not in values)
        settings._given = frozenset(values)
        return settings

    @model_validator(mode="after")
    def _changes_what_is_safe(self) -> Self:
        safe = [name for name in SAFE_TO_CHANGE if name in type(self).model_fields]
        safe.append(PLUGIN)
        for name in self.allow_change or ():
            is_free = name in type(self).model_fields and declared(type(self), name)["may_change"]
            if name not in safe and not is_free:
                raise ValueError(
                    f"--allow-change {name}: a resume can change only {', '.join(safe)}. For any "
                    "other, start a new run from this one's weights with --pretrained"
                )
        return self

    @model_validator(mode="after")
    def _repeats_each_set(self) -> Self:
        if (repeats := self.data_repeats) and len(repeats) != len(self.data):
            raise ValueError(
                f"--data names {len(self.data)} and --data-repeats has {len(repeats)}; give one "
                "number for each, and put a pattern in quotes so that it counts as one"
            )
        if repeats and set(repeats) == {1}:  # the same run as without the flag
            vars(self)["data_repeats"] = None
        return self

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.epochs is None) == (self.iters is None):
            raise ValueError("give the run's length as either --epochs or --iters, not both")
        return self

    @model_validator(mode="after")
    def _has_a_bearable_batch(self) -> Self:
        if self.effective_batch > LARGEST_BATCH:
            raise ValueError(
                f"--batch-size {self.batch_size} × --grad-accum {self.grad_accum} is over the "
                f"limit of {LARGEST_BATCH:,} samples in an update; lower one of them"
            )
        return self

    @model_validator(mode="after")
    def _has_data_to_evaluate(self) -> Self:
        if self.eval_every and not self.val_data:
            raise ValueError("--eval-every needs --val-data")
        return self

    @model_validator(mode="after")
    def _augments_in_order(self) -> Self:
        if self.augment and self.augment_on == "device":
            raise ValueError("--augment comes last, on the host, and so needs --augment-on host")
        return self

    @model_validator(mode="after")
    def _blurs_or_not(self) -> Self:
        if not self.blur and any(self.blur_p or ()):
            raise ValueError("--no-blur contradicts --blur-p; give one of them")
        return self

    def __eq__(self, other: object) -> bool:
        """By the values alone, however they came about."""
        return type(other) is type(self) and vars(other) == vars(self)

    @property
    def access(self) -> Access:
        # A read fails within three times its patience, so the cause is named before the time-out.
        return Access(self.image_key, self.cache_dir, self.cache_size, self.timeout / 5)

    @property
    def effective_batch(self) -> int:
        return self.batch_size * self.grad_accum

    @property
    def scaled_lr(self) -> float:
        return self.lr * self.effective_batch / 256 if self.scale_lr else self.lr

    @property
    def defaults_from_optimizer(self) -> tuple[str, ...]:
        """The settings that nobody gave, and that took a value from `OPTIMIZER_DEFAULTS`."""
        return self._from_optimizer

    @property
    def starting_weights(self) -> str | None:
        """Where the student's weights come from, unless they are random."""
        return None if self.pretrained == "none" else self.pretrained

    @property
    def chosen_defaults(self) -> dict[str, Any]:
        """What `with_defaults` has filled in."""
        return self._chosen

    def with_defaults(self, chosen: dict[str, Any], kind: type["Settings"] | None = None) -> Any:
        """Return these settings, or those of another method, with other defaults."""
        kind = kind or type(self)
        free = {name for name in Settings.model_fields if declared(Settings, name)["may_change"]}
        free.remove("batch_size")
        kept = {name: getattr(self, name) for name in (*self._given, *free, "arch")}
        known = {k: v for k, v in chosen.items() if k in kind.model_fields}
        used = overridden(known, kept)
        try:
            settings = kind(**used)
        except ValidationError as error:
            raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        settings._given, settings._model_args = self._given, self._model_args
        settings._chosen = {k: v for k, v in known.items() if k not in kept and used.get(k, v) == v}
        return settings

    def was_given(self, name: str) -> bool:
        """Whether a flag or the recipe set it."""
        return name in self._given

    def mathematics(self) -> dict[str, Any]:
        """Return the values that a resumed run must share with its checkpoint."""
        values = self.model_dump(mode="json")
        fixed = {k: v for k, v in values.items() if not declared(type(self), k)["may_change"]}
        return {**fixed, "effective_batch": self.effective_batch}


def crop_in_words(settings: Settings) -> str:
    width = settings.cropwidth
    return f"{settings.cropsize} × {width} px" if width else f"{settings.cropsize} px"


def overridden(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `values` laid over it. Either kind of length replaces the other."""
    if values.get("epochs") is not None or values.get("iters") is not None:
        base = {**base, "epochs": None, "iters": None}
    return {**base, **values}
