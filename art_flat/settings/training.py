"""The keywords of the trainers and of ``fit``."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator, Field

from art_flat.settings.declaration import Setting, options_from
from art_flat.settings.guard import Guard, guard_from
from art_flat.settings.options import Count, NonNegative, Norm, Number, Options, Positive, Precision, Seed

Interval = Literal["auto", "step", "epoch"]

_Ratio = Annotated[Number, Field(gt=0, le=1)]
_Guard = Annotated[Guard | str | bool | None, BeforeValidator(guard_from)]
_Decay = Annotated[
    Annotated[Number, Field(gt=0, lt=1)] | None, BeforeValidator(lambda ema: 0.999 if ema is True else ema or None)
]


class TrainerKeywords(TypedDict, total=False):
    """Each of these is also a recipe key and a flag of ``art-flat fit``."""

    norm: Annotated[Norm, Setting("inf", "How a perturbation's size is measured: inf or 2.", "inf|2")]
    ratio: Annotated[_Ratio, Setting(1.0, "The share of each batch that is attacked.", "SHARE")]
    eps_ramp_epochs: Annotated[
        NonNegative | None,
        Setting(None, "How long the radius takes to grow from 0; by default the first tenth of the run.", "N"),
    ]
    guard: Annotated[
        _Guard, Setting(Guard(), "The answer to a collapse: pgd, flat, stop, switch, warn or none.", "POLICY")
    ]
    augment: Annotated[Any, Setting(None, "Random changes to images, such as crop+flip.", "NAMES")]
    ema: Annotated[
        _Decay, Setting(None, "The decay of a moving average of the weights, which the model ends with.", "DECAY")
    ]
    precision: Annotated[
        Precision, Setting("auto", "The network's arithmetic: auto, float32, float16 or bfloat16.", "TYPE")
    ]
    accumulate: Annotated[Count, Setting(1, "Pass each batch through in this many parts, to save memory.", "N")]
    clip_norm: Annotated[Positive | None, Setting(None, "Clip the gradient's norm to this.", "NORM")]
    compile: Annotated[
        bool | None, Setting(None, "Whether to use torch.compile; by default, on GPU runs long enough to repay it.")
    ]
    cuda_graphs: Annotated[bool, Setting(True, "Whether to replay steps from CUDA graphs on a GPU.")]
    seed: Annotated[Seed | None, Setting(None, "The random seed.", "N")]


class TrainerSettings(options_from(TrainerKeywords)):  # type: ignore[misc]
    """The trainers' keywords, checked, with defaults filled in."""


class FitOptions(Options):
    """The keywords of ``fit``."""

    batch_size: Count = 128
    nb_epochs: Count = 20
    validation_data: Any = None
    scheduler: Any = None
    scheduler_interval: Interval = "auto"
    checkpoint_dir: Path | None = None
    shuffle: bool = True
