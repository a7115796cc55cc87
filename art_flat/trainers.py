"""The ART face of art-flat."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import torch
from art.attacks import EvasionAttack
from art.data_generators import DataGenerator
from art.defences.trainer import AdversarialTrainer
from art.estimators.classification import PyTorchClassifier
from torch.utils.data import DataLoader, Dataset
from torchattacks.attack import Attack

from art_flat.core.network import Network
from art_flat.core.scale import radius_too_large
from art_flat.core.threat import Threat
from art_flat.data.examples import Examples
from art_flat.engine.callbacks import Record, as_callbacks
from art_flat.engine.loop import BestWeights
from art_flat.errors import Caveat, InputError, refuse, unknown
from art_flat.interop import classifier as adapter
from art_flat.interop.attacks import attack_problems, bind, describe
from art_flat.interop.device_attack import DeviceAttack
from art_flat.interop.translation import on_device, steps_of, threat_behind
from art_flat.methods import FLAT, Hybrid, Method
from art_flat.methods.external import External
from art_flat.overfitting.guard import caveats_in
from art_flat.runtime.modes import plain_torch
from art_flat.runtime.randomness import derive
from art_flat.settings.arguments import Array, Radius
from art_flat.settings.declaration import spelt_out
from art_flat.settings.training import FitArguments, FitOptions, TrainerKeywords, TrainerSettings
from art_flat.training.choosing import method_and_settings
from art_flat.training.job import Outcome, Training

type Attacks = EvasionAttack | Attack | Sequence[EvasionAttack | Attack]
type Inputs = Array | Examples | Dataset | DataLoader | DataGenerator


class FastAdversarialTrainer(AdversarialTrainer):
    """Adversarial training of a ``PyTorchClassifier`` in place, with its own optimizer, loss and preprocessing.

    :param method: A name from ``art_flat.methods.METHODS``, by default ``"flat"``, whose settings may follow as
        keywords (``"pgd", steps=7``); a ``Method``; or torchattacks or ART attacks.
    :param attacks: ART's name for those attacks.
    :param eps: The radius in the units of the raw inputs: one number, or one for each feature, where 0 fixes a feature.
        Attacks from other libraries bring their own, and then only the guard uses this one.
    :param verbose: Whether to show a progress bar.
    """

    _trades_beta: float | None = None

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        method: str | Method | Attacks | None = None,
        *,
        attacks: Attacks | None = None,
        eps: Radius | None = None,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        adapter.require_classifier(classifier)
        if method is not None and attacks is not None:
            raise InputError("Pass `method` or `attacks`, not both.")
        choice: Any = next(one for one in (method, attacks, "flat") if one is not None)
        self.method: Method | None = None
        if isinstance(choice, str | Method):
            self.method, self.options = method_and_settings(choice, settings, TrainerSettings)
            listed = [DeviceAttack(classifier, spec, eps, self.options.norm) for spec in self.method.attacks()]
        else:
            listed = list(choice) if isinstance(choice, list | tuple) else [choice]
            if eps is None and listed:
                eps, norm = threat_behind(listed, classifier)
                settings.setdefault("norm", norm)
            self.options = TrainerSettings(**settings)
        self.eps, self.verbose = eps, verbose
        threat = adapter.threat_of(classifier, eps, self.options.norm)
        problems = list(adapter.training_problems(classifier))
        if threat.low is not None and threat.high is not None:
            bounds = (bound.expand(*classifier.input_shape) for bound in (threat.low, threat.high))
            problems += radius_too_large(threat, *bounds)
        if self.method is None:
            problems += [problem for attack in listed for problem in attack_problems(attack, threat)]
        refuse(problems)
        super().__init__(classifier, listed, self.options.ratio)
        self._own_attacks = self._attack_settings()
        self._fits = 0
        self._outcome = Outcome()

    @property
    def history(self) -> list[Record]:
        """One plain dict for each epoch of the latest ``fit``."""
        return self._outcome.history

    @property
    def caveats(self) -> list[Caveat]:
        """What the guard warned of in the latest ``fit``."""
        return caveats_in(self.history)

    @property
    def best(self) -> BestWeights | None:
        """The weights that were most robust on the latest ``fit``'s validation data, if it had any."""
        return self._outcome.best

    @property
    def precision(self) -> str | None:
        """The arithmetic that the latest ``fit`` ran in."""
        return self._outcome.precision

    @property
    def stopped(self) -> bool:
        """Whether the guard ended the latest ``fit`` early."""
        return self._outcome.stopped

    @spelt_out
    def fit(  # type: ignore[override]
        self,
        x: Inputs,
        y: Array | None = None,
        batch_size: int = 128,
        nb_epochs: int = 20,
        **settings: Unpack[FitArguments],
    ) -> None:
        """Train on arrays, tensors or memory maps; or on a ``Dataset`` or ``DataLoader``, without ``y``.

        :param y: Class indices, one-hot rows or soft labels.
        :param batch_size: Over all processes and accumulated parts together.
        """
        self._train(x, y, batch_size, nb_epochs, settings)

    @spelt_out
    def fit_generator(  # type: ignore[override]
        self, generator: DataGenerator | DataLoader, nb_epochs: int = 20, **settings: Unpack[FitArguments]
    ) -> None:
        """Train on an ART data generator, in its batches and its order."""
        if not isinstance(generator, DataGenerator | DataLoader):
            raise InputError(f"Expected an ART DataGenerator or a DataLoader, not {type(generator).__name__}.")
        self._train(generator, None, generator.batch_size or 1, nb_epochs, settings)

    @plain_torch()
    def _train(self, x: Inputs, y: Array | None, batch_size: int, nb_epochs: int, settings: Mapping[str, Any]) -> None:
        if strange := settings.keys() - FitOptions.model_fields.keys():
            raise TypeError(unknown("keyword of fit", min(strange), FitOptions.model_fields))
        fit = FitOptions(batch_size=batch_size, nb_epochs=nb_epochs, **settings)
        callbacks = as_callbacks(fit.callbacks)
        options = TrainerSettings(**{**dict(self.options), "ratio": self.ratio})
        classifier: Any = self._classifier
        refuse(adapter.training_problems(classifier))
        net, threat = adapter.network_of(classifier), adapter.threat_of(classifier, self.eps, options.norm)
        seed = derive(int(torch.randint(2**31, ())) if options.seed is None else options.seed, self._fits)
        method, self._outcome = self._method(net, threat), Outcome()
        Training(classifier, net, threat, method, options, fit, seed, self.verbose, self._outcome).run(x, y, callbacks)
        self._fits += 1

    def _method(self, net: Network, threat: Threat) -> Method:
        """As in ART, ``attacks`` decides: replace or alter it, and training follows."""
        if self.method is not None and self._attack_settings() == self._own_attacks:
            return self.method
        if not self.attacks:
            raise InputError("There are no attacks to train on. For ordinary training, use `method='standard'`.")
        refuse(problem for attack in self.attacks for problem in attack_problems(attack, threat))
        classifier: Any = self._classifier
        return External(
            perturbers=[on_device(attack, classifier, net) or bind(attack, net, threat) for attack in self.attacks],
            descriptions=[describe(attack) for attack in self.attacks],
            steps=max(map(steps_of, self.attacks)),
            beta=self._trades_beta,
        )

    def _attack_settings(self) -> list[tuple[int, str]]:
        return [(id(attack), repr(attack) if isinstance(attack, EvasionAttack) else "") for attack in self.attacks]


class AdversarialTrainerFLAT(FastAdversarialTrainer):
    """``FastAdversarialTrainer`` with FLAT. ``art_flat.methods.FLAT`` describes ``lam`` and ``k``."""

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: Radius,
        lam: float | None = None,
        k: float | Sequence[float] | dict[float, float] | None = None,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        super().__init__(classifier, FLAT(**_given(lam=lam, k=k)), eps=eps, verbose=verbose, **settings)


class AdversarialTrainerHybrid(FastAdversarialTrainer):
    """``FastAdversarialTrainer`` with clean, FGSM and PGD steps. ``art_flat.methods.Hybrid`` describes its keywords."""

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        *,
        eps: Radius,
        mix: Sequence[float] | dict[str, float] | None = None,
        every: Literal["batch", "epoch"] | None = None,
        fgsm_eps: float | None = None,
        pgd_eps: float | None = None,
        steps: int | None = None,
        step_size: float | None = None,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        own = _given(mix=mix, every=every, fgsm_eps=fgsm_eps, pgd_eps=pgd_eps, steps=steps, step_size=step_size)
        super().__init__(classifier, Hybrid(**own), eps=eps, verbose=verbose, **settings)


def _given(**settings: object) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
