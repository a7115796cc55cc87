"""The ART face of art-flat."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import torch
from art.attacks import EvasionAttack
from art.data_generators import DataGenerator
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier
from torch.utils.data import DataLoader

from art_flat.core.network import Network
from art_flat.core.scale import radius_too_large
from art_flat.core.threat import Threat
from art_flat.engine.callbacks import Record, as_callback
from art_flat.errors import InputError, refuse
from art_flat.interop import classifier as adapter
from art_flat.interop.attacks import attack_problems, bind, describe
from art_flat.interop.device_attack import DeviceAttack
from art_flat.methods import FLAT, Hybrid, Method, method_named
from art_flat.methods.external import External
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.randomness import derive
from art_flat.settings.declaration import spelt_out
from art_flat.settings.training import FitOptions, Interval, TrainerKeywords, TrainerSettings
from art_flat.training.job import Training


class FastAdversarialTrainer(AdversarialTrainer):
    """Adversarial training of a ``PyTorchClassifier`` in place, with its own optimizer, loss and preprocessing.

    :param method: A name from ``art_flat.methods.METHODS``, a ``Method``, or torchattacks or ART attacks.
    :param eps: The radius in the units of the raw inputs: one number, or one for each feature, where 0 fixes a feature.
        The guard uses it even where an attack has a radius of its own.
    :param verbose: Whether to show a progress bar.
    """

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        method: Any = "flat",
        *,
        eps: Any,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        self.options, self.eps, self.verbose = TrainerSettings(**settings), eps, verbose
        threat = adapter.threat_of(classifier, eps, self.options.norm)
        problems = list(adapter.training_problems(classifier))
        if threat.low is not None and threat.high is not None:
            problems += radius_too_large(
                threat, *(bound.expand(*classifier.input_shape) for bound in (threat.low, threat.high))
            )
        self.method: Method | None = method_named(method) if isinstance(method, str) else None
        if isinstance(method, Method):
            self.method = method
        if self.method is None:
            attacks = list(method) if isinstance(method, list | tuple) else [method]
            problems += [problem for attack in attacks for problem in attack_problems(attack, threat)]
        else:
            attacks = [DeviceAttack(classifier, spec, eps, self.options.norm) for spec in self.method.attacks()]
        refuse(problems)
        super().__init__(classifier, attacks, self.options.ratio)
        self._own_attacks = self._attack_settings()
        self._fits = 0
        self.history: list[Record] = []
        """One plain dict for each epoch of the latest ``fit``."""
        self.stopped = False
        """Whether the guard ended the latest ``fit`` early."""

    @plain_torch()
    def fit(  # type: ignore[override]
        self,
        x: Any,
        y: Any = None,
        batch_size: int = 128,
        nb_epochs: int = 20,
        *,
        validation_data: Any = None,
        scheduler: Any = None,
        scheduler_interval: Interval = "auto",
        callbacks: Sequence[Any] | None = None,
        checkpoint_dir: str | Path | None = None,
        shuffle: bool = True,
    ) -> None:
        """Train on arrays, tensors or memory maps; or on a ``Dataset`` or ``DataLoader``, without ``y``.

        :param y: Class indices, one-hot rows or soft labels.
        :param batch_size: Over all processes and accumulated parts together.
        :param validation_data: A pair, ``Dataset`` or ``DataLoader`` to measure after each epoch, for ``history``.
        :param scheduler: Built on ``classifier.optimizer``. ``OneCycleLR`` and ``CyclicLR`` step after each batch and
            others after each epoch, unless ``scheduler_interval`` is ``"step"`` or ``"epoch"``.
        :param callbacks: ``Callback`` objects, or functions of an epoch's record. One that returns True stops the run.
        :param checkpoint_dir: Where to save after each epoch. If it holds a checkpoint of this run, training resumes.
        """
        fit = FitOptions(
            batch_size=batch_size,
            nb_epochs=nb_epochs,
            validation_data=validation_data,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            checkpoint_dir=checkpoint_dir,
            shuffle=shuffle,
        )
        listed = callbacks if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
        hooks = [as_callback(callback) for callback in listed]
        options = TrainerSettings(**{**dict(self.options), "ratio": self.ratio})
        classifier: Any = self._classifier
        refuse(adapter.training_problems(classifier))
        net, threat = adapter.network_of(classifier), adapter.threat_of(classifier, self.eps, options.norm)
        seed = int(torch.randint(2**31, ())) if options.seed is None else options.seed
        training = Training(
            classifier, net, threat, self._method(net, threat), options, fit, derive(seed, self._fits), self.verbose
        )
        self.history = []
        self.stopped = training.run(x, y, hooks, self.history)
        self._fits += 1

    def fit_generator(self, generator: DataGenerator | DataLoader, nb_epochs: int = 20, **options: Any) -> None:
        """Train on an ART data generator, in its batches and its order. Keywords are those of ``fit``."""
        if not isinstance(generator, DataGenerator | DataLoader):
            raise InputError(f"Expected an ART DataGenerator or a DataLoader, not {type(generator).__name__}.")
        self.fit(generator, None, generator.batch_size or 1, nb_epochs, **options)

    def _method(self, net: Network, threat: Threat) -> Method:
        """As in ART, ``attacks`` decides: replace or alter it, and training follows."""
        if self.method is not None and self._attack_settings() == self._own_attacks:
            return self.method
        if not self.attacks:
            raise InputError("There are no attacks to train on. For ordinary training, use method='standard'.")
        return External(
            perturbers=[bind(attack, net, threat) for attack in self.attacks],
            descriptions=[describe(attack) for attack in self.attacks],
        )

    def _attack_settings(self) -> list[tuple[int, str]]:
        return [(id(attack), repr(attack) if isinstance(attack, EvasionAttack) else "") for attack in self.attacks]


class AdversarialTrainerFLAT(FastAdversarialTrainer):
    """``FastAdversarialTrainer`` with FLAT. It takes ``lam`` and ``k`` (see ``art_flat.methods.FLAT``) as well."""

    def __init__(self, classifier: PyTorchClassifier, *, eps: Any, **options: Any) -> None:
        super().__init__(classifier, _take_method(FLAT, options), eps=eps, **options)


class AdversarialTrainerHybrid(FastAdversarialTrainer):
    """``FastAdversarialTrainer`` with clean, FGSM and PGD steps.

    It takes ``mix``, ``every``, ``fgsm_eps``, ``pgd_eps``, ``steps`` and ``step_size``, as ``Hybrid`` does.
    """

    def __init__(self, classifier: PyTorchClassifier, *, eps: Any, **options: Any) -> None:
        super().__init__(classifier, _take_method(Hybrid, options), eps=eps, **options)


def _take_method(kind: type[Method], options: dict[str, Any]) -> Method:
    """Build a method from its own keywords, and remove them from ``options``."""
    return kind(**{name: options.pop(name) for name in kind.model_fields if name in options})
