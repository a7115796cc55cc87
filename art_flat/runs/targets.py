"""Opening what is to be evaluated: a run, a user's own weights or model, an exported model, or a RobustBench model."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

from art.estimators.classification import PyTorchClassifier

from art_flat.data.overlap import HeldOut
from art_flat.data.reading import default_data_dir
from art_flat.errors import Caveat, InputError, refuse
from art_flat.evaluation.robustbench.tracks import track_for
from art_flat.evaluation.robustbench.zoo import import_robustbench
from art_flat.models.export import load_exported
from art_flat.models.names import is_hub_folder, library_of
from art_flat.runs.claiming import holds_run
from art_flat.runs.config import Config, Layer, normalised
from art_flat.runs.folder import WEIGHT_FILES, RunFolder
from art_flat.runs.held_out import held_out, whole_or_test
from art_flat.runs.metadata import Metadata
from art_flat.runs.preparing import bounds_for, prepare_evaluation, radius_for, threat_caveats
from art_flat.runs.rebuilding import rebuild
from art_flat.runs.sources import Objects, read_source_for
from art_flat.runtime.hardware import Hardware
from art_flat.settings.names import OBJECT
from art_flat.settings.radii import read_eps


@dataclass(frozen=True)
class Target:
    name: str
    """For a page, so without any folder's name."""
    config: Config
    metadata: Metadata
    classifier: PyTorchClassifier
    test: HeldOut
    caveats: list[Caveat] = field(default_factory=list)


def run_behind(target: str | Path) -> RunFolder | None:
    """The run that a target is, or is one of the models of."""
    path = Path(target)
    if path.name in (*WEIGHT_FILES, "model.pt2") and holds_run(path.parent):
        return RunFolder.open(path.parent)
    is_hub_model = is_hub_folder(path) and not holds_run(path)
    return RunFolder.open(path) if target and path.is_dir() and not is_hub_model else None


def open_target(target: str, run: RunFolder | None, settings: Layer, objects: Objects) -> Target:
    device = Hardware.named(settings.get("device", "auto")).device.type
    if run is not None:
        return _from_run(run, Path(target), settings, objects, device)
    name = Path(target).name or type(objects.model).__name__
    if target.lower().endswith(".pt2"):
        objects, target = replace(objects, model=load_exported(Path(target), device)), OBJECT
    elif objects.model is not None:
        target = OBJECT
    elif Path(target).is_file():
        raise InputError(
            f"{target} does not say how its model is built. Evaluate file.py:factory, with it as `weights`."
        )
    elif ":" not in target and "/" not in target and "weights" not in settings and not Path(target).is_dir():
        return _from_zoo(target, settings, device)
    config = Config(**normalised({**settings, "model": target}))
    has_weights = config.weights or target == OBJECT or library_of(config.model) == "hf"
    lacking = [key for key in ("data", "eps") if key not in settings] + ["weights"] * (not has_weights)
    refuse(f"Evaluating {name} needs `{key}`." for key in lacking)
    ready = prepare_evaluation(config, objects)
    classifier = ready.metadata.classifier(ready.model.eval(), device)
    return Target(name, config, ready.metadata, classifier, ready.test)


def _from_run(run: RunFolder, target: Path, settings: Layer, objects: Objects, device: str) -> Target:
    refuse(f"A run folder has its own `{name}`." for name in ("weights", "mean", "std") if name in settings)
    trained, metadata = run.config(), run.metadata()
    config = trained.changed(**{key: value for key, value in settings.items() if key != "model"})
    if config.norm != trained.norm and "eps" not in settings:
        raise InputError("The run was trained for another norm, so give `eps` as well.")
    if "bounds" in settings:
        metadata = metadata.model_copy(update={"bounds": bounds_for(config, metadata)})
    if "eps" in settings:
        metadata = metadata.model_copy(update={"eps": radius_for(config.eps, metadata)})
    if target.name == "model.pt2" and target.is_file():
        model = load_exported(target, device)
    else:
        state = run.weights(target.name if target != run.path else "model.pt")
        given = settings.get("model") if objects.model is None else objects.model
        model = rebuild(run.path, trained, metadata, state, given, device)
    same_source = config.data == trained.data
    test = held_out(config, metadata, run=run.path, same_source=same_source, objects=objects)
    caveats = [*(() if target.name == "best.pt" else run.caveats()), *threat_caveats(metadata.eps, metadata)]
    return Target(run.path.resolve().name, config, metadata, metadata.classifier(model.eval(), device), test, caveats)


def _from_zoo(name: str, settings: Layer, device: str) -> Target:
    config = Config(**normalised({"data": "cifar10", **settings}))
    robustbench = import_robustbench()
    homes = {
        (dataset.value, threat.value)
        for dataset, threats in robustbench.model_zoo.model_dicts.items()
        for threat, models in threats.items()
        if name in models
    }
    if not homes:
        raise InputError(f"{name} is not a run folder, a file.py:factory or a RobustBench model.")
    found = read_source_for(config)
    track = track_for(len(found.classes), config.norm)
    if track is None or (track.dataset, track.threat) not in homes:
        tracks = ", ".join(sorted(map(" ".join, homes)))
        raise InputError(
            f"{name} is a model for {tracks}. Choose `data` and `norm` to match; ImageNet is not supported."
        )
    folder = Path(config.data_dir or default_data_dir()) / "robustbench"
    try:
        with redirect_stdout(sys.stderr):
            model = robustbench.load_model(name, folder, track.dataset, track.threat)
    except Exception as error:  # Its downloader raises many kinds.
        path = folder / track.dataset / track.threat / f"{name}.pt"
        raise InputError(
            f"RobustBench could not load {name}: {error}. If the download failed, put it at {path}."
        ) from error
    test = whole_or_test(found)
    config = config.changed(eps=track.eps if config.eps is None else config.eps)
    metadata = Metadata(
        shape=test.split.x.shape[1:],
        classes=found.classes,
        outputs=track.classes,
        eps=read_eps(config.eps, None, None, 3),
        bounds=found.bounds,
        mean=[0],
        std=[1],
    )
    return Target(name, config, metadata, metadata.classifier(model, device), test)
