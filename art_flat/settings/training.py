"""The keywords of the trainers and of ``fit``."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field

from art_flat.settings.declaration import Setting, options_from
from art_flat.settings.guard import Guard, guard_from
from art_flat.settings.options import Classes, Count, NonNegative, Norm, Number, Positive, Precision, Seed

Interval = Literal["auto", "step", "epoch"]
Epochs = Annotated[Count, Field(le=100_000)]
BatchSize = Annotated[Count, Field(le=2**20)]


_Ratio = Annotated[Number, Field(gt=0, le=1)]
_Guard = Annotated[Guard | str | bool | None, BeforeValidator(guard_from)]
_Decay = Annotated[
    Annotated[Number, Field(gt=0, lt=1)] | None, BeforeValidator(lambda ema: 0.999 if ema is True else ema or None)
]


_ClassNames = Annotated[
    Annotated[list[str], BeforeValidator(lambda names: [str(name) for name in names])] | None,
    Setting(None, "A name for each class, for warnings and for attacking_classes."),
]


class LossKeywords(TypedDict, total=False):
    """What the trainers and ``AdversarialLoss`` both take."""

    norm: Annotated[Norm, Setting("inf", "How a perturbation's size is measured: inf or 2.", "inf|2")]
    ratio: Annotated[_Ratio, Setting(1.0, "The share of each batch that is attacked.", "SHARE")]
    attacking_classes: Annotated[
        Classes | None,
        Setting(None, "The classes whose examples are attacked, by name or index; by default all.", "A,B"),
    ]
    guard: Annotated[
        _Guard, Setting(Guard(), "The answer to a collapse: pgd, flat, stop, switch, warn or none.", "POLICY")
    ]
    awp: Annotated[
        Annotated[NonNegative, Field(lt=1)],
        Setting(0.0, "Adversarial weight perturbation, as a share of each layer's norm; 0.005 is usual.", "SHARE"),
    ]
    precision: Annotated[
        Precision, Setting("auto", "The network's arithmetic: auto, float32, float16 or bfloat16.", "TYPE")
    ]
    seed: Annotated[Seed | None, Setting(None, "The random seed.", "N")]


class TrainerKeywords(LossKeywords, total=False):
    """Each of these is also a recipe key and a flag of ``art-flat fit``."""

    eps_ramp_epochs: Annotated[
        NonNegative | None,
        Setting(None, "How long the radius takes to grow from 0; by default the first tenth of the run.", "N"),
    ]
    awp_warmup_epochs: Annotated[NonNegative, Setting(0.0, "The epochs before weight perturbation begins.", "N")]
    augment: Annotated[Any, Setting(None, "Random changes to images, such as crop+flip.", "NAMES")]
    ema: Annotated[
        _Decay, Setting(None, "The decay of a moving average of the weights, which the model ends with.", "DECAY")
    ]
    accumulate: Annotated[Count, Setting(1, "Pass each batch through in this many parts, to save memory.", "N")]
    clip_norm: Annotated[Positive | None, Setting(None, "Clip the gradient's norm to this.", "NORM")]
    compile: Annotated[
        bool | None, Setting(None, "Whether to use torch.compile; by default, on GPU runs long enough to repay it.")
    ]
    cuda_graphs: Annotated[bool, Setting(True, "Whether to replay steps from CUDA graphs on a GPU.")]


class OwnLoopKeywords(LossKeywords, total=False):
    """The keywords of ``AdversarialLoss``. A step is one update of the weights."""

    total_steps: Annotated[Count | None, Setting(None, "The length of the run, which times the ramp and the guard.")]
    steps_per_epoch: Annotated[Count | None, Setting(None, "With it, random draws are those that the trainers make.")]
    eps_ramp_steps: Annotated[
        NonNegative | None,
        Setting(None, "How long the radius takes to grow from 0; by default a tenth of total_steps, or else 200."),
    ]
    awp_warmup_steps: Annotated[NonNegative, Setting(0.0, "The steps before weight perturbation begins.")]
    accumulate: Annotated[Count, Setting(1, "How many calls make one step, if the loop accumulates gradients.")]
    probe_data: Annotated[
        Any, Setting(None, "Training examples (x, y) for the guard; by default it samples the first batches.")
    ]
    class_names: _ClassNames


class FitKeywords(TypedDict, total=False):
    """The keywords of ``fit`` that are also recipe keys and flags."""

    validate_every: Annotated[Count, Setting(1, "Validate after every so many epochs, and after the last.", "N")]
    extra_share: Annotated[
        Annotated[Number, Field(gt=0, lt=1)], Setting(0.5, "The share of each batch that is extra data.", "SHARE")
    ]


class FurtherFitArguments(FitKeywords, total=False):
    """The keywords of ``fit`` that none of ART's trainers takes by position."""

    extra_data: Annotated[Any, Setting(None, "A pair (x, y) or a path: further examples, mixed into each batch.")]
    scheduler_interval: Annotated[Interval, Setting("auto", "Whether it counts each step or each epoch.")]
    callbacks: Annotated[Any, Setting(None, "Callback objects, or functions of an epoch's record.")]
    checkpoint_dir: Annotated[
        Annotated[str | Path, AfterValidator(lambda path: Path(path))] | None,
        Setting(None, "Where to save after each epoch. If it holds a checkpoint of this run, training resumes."),
    ]
    shuffle: Annotated[bool, Setting(True, "Whether arrays and datasets are shuffled for each epoch.")]
    class_names: _ClassNames


class ScheduledFitArguments(FurtherFitArguments, total=False):
    scheduler: Annotated[Any, Setting(None, "A scheduler from torch or timm, built on classifier.optimizer.")]


class FitArguments(ScheduledFitArguments, total=False):
    """Every keyword of ``fit`` and ``fit_generator``."""

    validation_data: Annotated[
        Any, Setting(None, "A pair (x, y), a Dataset or a DataLoader, measured for the history and the best weights.")
    ]


class TrainerSettings(options_from(TrainerKeywords)):  # type: ignore[misc]
    """The trainers' keywords, checked, with defaults filled in."""


class LossSettings(options_from(OwnLoopKeywords)):  # type: ignore[misc]
    """The settings of an ``AdversarialLoss``, checked, with defaults filled in."""

    eps: Any
    clip_values: Any


class FitOptions(options_from(FitArguments)):  # type: ignore[misc]
    """The arguments of ``fit``, checked, with defaults filled in."""

    batch_size: BatchSize = 128
    nb_epochs: Epochs = 20
