"""The settings of an evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

from pydantic import BeforeValidator, Field, InstanceOf, StrictBool

from art_flat.settings.declaration import Setting, options_from
from art_flat.settings.options import Classes, Count, Listed, Norm, Precision, Seed


class EvaluationKeywords(TypedDict, total=False):
    norm: Annotated[Norm, Setting("inf", "The norm that measures a change: inf or 2.")]
    clip_values: Annotated[
        Sequence[Any] | None,
        BeforeValidator(lambda pair: list(pair) if hasattr(pair, "shape") else pair),
        Setting(None, "A plain module's lowest and highest input. By default 0 and 1 for images within those."),
    ]
    attacking_classes: Annotated[
        Classes | None,
        Setting(None, "Attack only the examples of these classes, given by index or name. The rest are scored clean."),
    ]
    class_names: Annotated[list[str] | None, Listed, Setting(None, "The classes' names, in the order of the outputs.")]
    adversarial: Annotated[
        StrictBool | Path,
        Setting(False, "True puts the adversarial examples in the report. Given an .npz file, it saves them too."),
    ]
    seed: Annotated[Seed, Setting(0, "With the batch size, it fixes the result.")]
    batch_size: Annotated[Count | None, Setting(None, "By default it follows from the model and the device.")]
    precision: Annotated[Precision, Setting("auto", "Of the attacks' passes. Results are always checked in float32.")]
    checkpoint: Annotated[Path | None, Setting(None, "A file to save progress in, and to resume from.")]
    checks: Annotated[bool, Setting(True, "Whether to run the sanity checks.")]
    caveats: Annotated[Sequence[InstanceOf[str]], Setting((), "Caveats of your own, to join the report's warnings.")]
    left_out: Annotated[int, Field(ge=0), Setting(0, "How many examples you left out as being training examples.")]
    verbose: Annotated[bool, Setting(True, "Whether to show a progress bar.")]


EvaluationSettings = options_from(EvaluationKeywords)
