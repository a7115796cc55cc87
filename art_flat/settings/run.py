"""The settings of a whole run. Each line is a keyword of ``runs.fit``, a recipe key and a flag."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BeforeValidator, Field, NonNegativeInt

from art_flat.errors import InputError
from art_flat.settings.declaration import Setting, declared
from art_flat.settings.options import Count, Listed, NonNegative, Number, Positive, Share
from art_flat.settings.training import BatchSize, Epochs, FitKeywords, TrainerKeywords

FORMAT = 2
"""The version of the run folder's layout."""


def _radius(eps: Any) -> Any:
    from art_flat.settings.radii import eps_spec  # It needs NumPy, which --help does without.

    return eps_spec(eps)


def _class_weights(choice: Any) -> Any:
    if isinstance(choice, dict):
        return {str(name): weight for name, weight in choice.items()}
    if not isinstance(choice, str) or choice.strip().lower() in ("balanced", "none"):
        return str(choice).strip().lower()
    if not all("=" in entry for entry in choice.split(",")):
        raise InputError(f"give balanced, none, or weights such as 'fraud=20,*=1'; not {choice!r}.")
    return {name.strip(): weight for name, _, weight in (entry.rpartition("=") for entry in choice.split(","))}


_Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Name = Annotated[str, BeforeValidator(str)]
_Names = Annotated[list[_Name], Listed]
_Path = Annotated[str | Path, BeforeValidator(str)]
_Fraction = Annotated[Number, Field(ge=0, lt=1)]
_ClassWeights = Annotated[dict[str, Positive] | Literal["balanced", "none"], BeforeValidator(_class_weights)]
Radius = Annotated[float | str | dict[str, float | str], BeforeValidator(_radius)]


class SourceKeywords(TypedDict, total=False):
    """In Python these two may also be the objects themselves."""

    data: Annotated[
        str,
        Setting(
            "digits",
            "digits, mnist, fashion-mnist, cifar10, cifar100 or svhn; a folder of images; or a file of arrays or a "
            "table.",
            "NAME|PATH",
        ),
    ]
    model: Annotated[
        str,
        Setting(
            "cnn",
            "A built-in network such as cnn, mlp or resnet18; timm:NAME, torchvision:NAME or hf:NAME; or "
            "file.py:factory.",
            "NAME",
        ),
    ]


class DataKeywords(TypedDict, total=False):
    """How the data is read. ``load_data`` takes each under the same name."""

    label: Annotated[_Name | None, Setting(None, "A table's label column, or the .npy file of labels.", "COLUMN")]
    drop: Annotated[_Names, Setting([], "Table columns to leave out.", "A,B")]
    keep: Annotated[_Names, Setting([], "Table columns to keep although they look like identifiers.", "A,B")]
    categories: Annotated[_Names, Setting([], "Table columns whose numbers stand for categories.", "A,B")]
    decimal: Annotated[
        Literal[".", ","] | None, Setting(None, "A table's decimal mark, if its numbers do not show it.", ".|,")
    ]
    image_dir: Annotated[_Path | None, Setting(None, "The folder of the images that a table lists.", "DIR")]
    image_size: Annotated[
        Count | tuple[Count, Count] | None, Setting(None, "The side that image files are brought to.", "N")
    ]
    data_dir: Annotated[
        _Path | None, Setting(None, "Where downloads go; by default $ART_FLAT_DATA or ~/.cache/art-flat.", "DIR")
    ]


class ModelKeywords(TypedDict, total=False):
    weights: Annotated[
        _Path | None,
        Setting(None, "A state dict, a safetensors file or a run folder; or pretrained for a library's own.", "FILE"),
    ]
    mean: Annotated[
        Annotated[list[Number], Listed] | None, Setting(None, "What is subtracted from each channel or column.", "A,B")
    ]
    std: Annotated[
        Annotated[list[Positive], Listed] | None,
        Setting(None, "What each is then divided by.", "A,B"),
    ]
    classes: Annotated[_Names | None, Setting(None, "The class names, in the order of the weights' outputs.", "A,B")]
    input_size: Annotated[
        Annotated[Count, Field(le=8192)] | None,
        Setting(None, "The side that the model scales images to before its network sees them.", "N"),
    ]
    one_logit: Annotated[bool, Setting(False, "Whether the model has one output for two classes.")]
    model_settings: Annotated[dict[str, Any], Setting({}, "The model's own settings, as in --set model.width=32.")]
    device: Annotated[
        Annotated[Literal["auto", "cpu", "cuda"], _Lower],
        Setting("auto", "By default a GPU if there is one.", "auto|cpu|cuda"),
    ]


class ThreatKeywords(TypedDict, total=False):
    bounds: Annotated[
        str | tuple[float, float] | dict[str, str | tuple[float, float]] | None,
        Setting(None, "The valid inputs. For tables also 'age=0:120,income=0:'.", "LOW:HIGH"),
    ]


class SharingKeywords(TypedDict, total=False):
    show_examples: Annotated[
        bool, Setting(False, "Whether the page and diagnostics.npz hold examples of your own data.")
    ]


class TrainingKeywords(TypedDict, total=False):
    method: Annotated[str, Setting("flat", "flat, flat-trades, hybrid, fgsm, pgd, ..., or file.py:Class.", "NAME")]
    method_settings: Annotated[dict[str, Any], Setting({}, "The method's own settings, as in --set method.steps=5.")]
    eps: Annotated[
        Radius | None,
        Setting(
            None,
            "How far an attacker may change an input, such as 8/255. For tables also 0.1std, or 'age=2,*=0'.",
            "RADIUS",
        ),
    ]
    epochs: Annotated[Epochs, Setting(20, "Passes over the training data.", "N")]
    batch_size: Annotated[BatchSize, Setting(128, "Examples in a batch.", "N")]
    class_weights: Annotated[
        _ClassWeights | None,
        Setting(
            None,
            "balanced, none, or weights by class such as 'fraud=20,*=1'. By default balanced where one class has twice "
            "the examples of another.",
            "WEIGHTS",
        ),
    ]
    label_smoothing: Annotated[_Fraction, Setting(0.0, "The share of each label spread over all classes.", "SHARE")]
    extra_data: Annotated[_Path | None, Setting(None, "Further examples, mixed into each batch.", "PATH")]
    limit: Annotated[Count | None, Setting(None, "Train on at most this many examples.", "N")]
    validation: Annotated[
        NonNegativeInt,
        Setting(500, "Hold out this many training examples for validation, and never over a tenth.", "N"),
    ]


class OptimizerKeywords(TypedDict, total=False):
    optimizer: Annotated[
        Annotated[Literal["sgd", "adam", "adamw", "muon"], _Lower],
        Setting("adamw", "sgd, adam, adamw or muon. Naming another resets its rate, momentum and decay.", "NAME"),
    ]
    lr: Annotated[Positive | None, Setting(None, "The peak learning rate.", "RATE")]
    momentum: Annotated[_Fraction | None, Setting(None, "The optimizer's momentum.", "X")]
    weight_decay: Annotated[NonNegative | None, Setting(None, "The optimizer's weight decay.", "X")]
    schedule: Annotated[
        Annotated[Literal["constant", "linear", "one-cycle", "step", "cosine"], _Lower],
        Setting("linear", "How the rate changes: linear, one-cycle, step, cosine or constant.", "NAME"),
    ]
    warmup: Annotated[_Fraction, Setting(0.15, "The share of the run for which the linear schedule rises.", "SHARE")]
    milestones: Annotated[
        Annotated[list[Share], Listed],
        Setting([0.8, 0.9], "The shares of the run at which the step schedule divides the rate by 10.", "A,B"),
    ]
    cycle_epochs: Annotated[
        Count | None, Setting(None, "The length of the cosine schedule; by default the run's.", "N")
    ]


class EvaluationKeywords(DataKeywords, ModelKeywords, ThreatKeywords, SharingKeywords, total=False):
    """The settings that ``evaluate_target`` shares with ``fit``."""


class RunKeywords(EvaluationKeywords, TrainingKeywords, OptimizerKeywords, TrainerKeywords, FitKeywords, total=False):
    """The settings of ``fit``."""


class RecipeKeywords(SourceKeywords, RunKeywords, total=False):
    """Every key of a recipe."""


GROUPS: dict[str, tuple[type, ...]] = {
    "Data and model": (SourceKeywords, DataKeywords, ModelKeywords, SharingKeywords),
    "Training": (TrainingKeywords, ThreatKeywords, TrainerKeywords, FitKeywords),
    "Optimizer": (OptimizerKeywords,),
}
"""The headings of the command's help and of the reference."""


def grouped() -> dict[str, dict[str, tuple[Any, Setting]]]:
    return {
        heading: {name: found for keywords in members for name, found in declared(keywords).items()}
        for heading, members in GROUPS.items()
    }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_table(name: str) -> bool:
    """Tables of further settings have no flag of their own; ``--set`` reaches into them."""
    return name.endswith("_settings")


def reference() -> str:
    """Every setting as a Markdown table."""
    lines = ["| Key | Flag | Meaning |", "|---|---|---|"]
    for heading, settings in grouped().items():
        lines.append(f"| **{heading}** | | |")
        for name, (_, setting) in settings.items():
            meaning = setting.help.replace("|", r"\|").replace("*", r"\*")
            lines.append(f"| `{name}` | `{'--set' if is_table(name) else flag(name)}` | {meaning} |")
    return "\n".join(lines)
