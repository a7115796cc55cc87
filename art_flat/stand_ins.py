"""Trainers with the names and signatures of ART's own, so that a script needs only its import changed."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from art.attacks import EvasionAttack
from art.attacks.evasion import ProjectedGradientDescent
from art.data_generators import DataGenerator
from art.estimators.classification import PyTorchClassifier
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from art_flat.engine.callbacks import Callback, StepInfo, as_callbacks
from art_flat.errors import InputError, unknown
from art_flat.interop.classifier import require_classifier
from art_flat.settings.arguments import Array
from art_flat.settings.declaration import spelt_out
from art_flat.settings.options import norm_name
from art_flat.settings.training import FurtherFitArguments, ScheduledFitArguments, TrainerKeywords
from art_flat.trainers import FastAdversarialTrainer, Inputs

Pair = tuple[Array, Array]
_FBF_PEAK_RATE = 0.21
_EMA = 0.999
"""Most of ART's trainers keep the rate constant, and then the last weights' robustness swings by several points."""


class AdversarialTrainerMadryPGD(FastAdversarialTrainer):
    """Training on PGD examples (Madry et al., arXiv:1706.06083). As in ART, the default radius suits inputs in 0..255.

    :param nb_epochs: Used unless ``fit`` is given its own; ``batch_size`` likewise.
    """

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        nb_epochs: int | None = 205,
        batch_size: int | None = 128,
        eps: float = 8,
        eps_step: float = 2,
        max_iter: int = 7,
        num_random_init: int = 1,
        *,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        require_classifier(classifier)
        self.nb_epochs, self.batch_size = nb_epochs, batch_size
        self.attack = ProjectedGradientDescent(
            classifier,
            norm=float(norm_name(settings.get("norm", "inf"))),
            eps=eps,
            eps_step=eps_step,
            max_iter=max_iter,
            num_random_init=num_random_init,
        )
        settings.setdefault("ema", _EMA)
        super().__init__(classifier, self.attack, verbose=verbose, **settings)

    @property
    def trainer(self) -> FastAdversarialTrainer:
        """ART's class holds a general trainer by this name, which scripts use for ``fit_generator``."""
        return self

    @spelt_out
    def fit(  # type: ignore[override]
        self,
        x: Inputs,
        y: Array | None = None,
        validation_data: Pair | None = None,
        batch_size: int | None = None,
        nb_epochs: int | None = None,
        **settings: Unpack[ScheduledFitArguments],
    ) -> None:
        batch_size = self.batch_size if batch_size is None else batch_size
        nb_epochs = self.nb_epochs if nb_epochs is None else nb_epochs
        if batch_size is None or nb_epochs is None:
            raise InputError("Pass `batch_size` and `nb_epochs`, to the trainer or to fit.")
        self._train(x, y, batch_size, nb_epochs, {**settings, "validation_data": validation_data})


class _WithScheduler(FastAdversarialTrainer):
    """The ``fit`` that ART's FBF, TRADES and AWP trainers share."""

    @spelt_out
    def fit(  # type: ignore[override]
        self,
        x: Inputs,
        y: Array | None = None,
        validation_data: Pair | None = None,
        batch_size: int = 128,
        nb_epochs: int = 20,
        scheduler: LRScheduler | None = None,
        **settings: Unpack[FurtherFitArguments],
    ) -> None:
        self._train(
            x, y, batch_size, nb_epochs, {**settings, "validation_data": validation_data, "scheduler": scheduler}
        )


class AdversarialTrainerFBFPyTorch(_WithScheduler):
    """FGSM from a random start, with a triangular learning rate and clipped gradients (Wong et al., arXiv:2001.03994).

    The rate peaks at 0.21 for SGD, as in ART, and at its own for any other optimizer. A ``scheduler`` replaces that.

    :param use_amp: Ignored: ``precision`` chooses the arithmetic.
    """

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        eps: float = 8,
        use_amp: bool = False,
        *,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        settings.setdefault("clip_norm", 0.5)
        super().__init__(classifier, "fast", eps=eps, verbose=verbose, **settings)

    def _train(self, x: Inputs, y: Array | None, batch_size: int, nb_epochs: int, settings: Mapping[str, Any]) -> None:
        optimizer: Any = self._classifier.optimizer
        if settings.get("scheduler") is not None:
            super()._train(x, y, batch_size, nb_epochs, settings)
            return
        triangle = _TriangularRate(optimizer, nb_epochs)
        callbacks = [triangle, *as_callbacks(settings.get("callbacks"))]
        try:
            super()._train(x, y, batch_size, nb_epochs, {**settings, "callbacks": callbacks})
        finally:
            triangle.set_share_of_own(1.0)


class _TriangularRate(Callback):
    def __init__(self, optimizer: Optimizer, epochs: int) -> None:
        self.optimizer, self.epochs = optimizer, epochs
        self.rates = [group["lr"] for group in optimizer.param_groups]

    def on_step_begin(self, step: StepInfo) -> None:
        peak = _FBF_PEAK_RATE / self.rates[0] if isinstance(self.optimizer, SGD) and self.rates[0] else 1.0
        corners = [0, self.epochs * 2 // 5 / self.epochs, 1]
        self.set_share_of_own(float(np.interp(step.step / step.total_steps, corners, [0, peak, 0])))

    def set_share_of_own(self, share: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = share * rate


class AdversarialTrainerTRADESPyTorch(_WithScheduler):
    """``ℓ(x) + beta · KL(p(x) ‖ p(x′))`` (Zhang et al., arXiv:1901.08573), with x′ from ``attack`` as in ART."""

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        attack: EvasionAttack,
        beta: float,
        *,
        eps: float | None = None,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        self._trades_beta = beta
        settings.setdefault("ema", _EMA)
        super().__init__(classifier, attack, eps=eps, verbose=verbose, **settings)

    @spelt_out
    def fit_generator(  # type: ignore[override]
        self,
        generator: DataGenerator | DataLoader,
        nb_epochs: int = 20,
        scheduler: LRScheduler | None = None,
        *,
        validation_data: Pair | None = None,
        **settings: Unpack[FurtherFitArguments],
    ) -> None:
        super().fit_generator(generator, nb_epochs, validation_data=validation_data, scheduler=scheduler, **settings)


class AdversarialTrainerAWPPyTorch(_WithScheduler):
    """Adversarial weight perturbation (Wu et al., arXiv:2004.05884).

    :param proxy_classifier: Not used: the perturbation is found without a second model.
    :param mode: ``"PGD"`` or ``"TRADES"``, whose weight is ``beta``.
    :param gamma: The perturbation's size, as a share of each layer's norm.
    :param warmup: The epochs before it begins.
    """

    @spelt_out
    def __init__(
        self,
        classifier: PyTorchClassifier,
        proxy_classifier: PyTorchClassifier | None,
        attack: EvasionAttack,
        mode: str,
        gamma: float,
        beta: float,
        warmup: int,
        *,
        eps: float | None = None,
        verbose: bool = True,
        **settings: Unpack[TrainerKeywords],
    ) -> None:
        if mode.lower() not in ("pgd", "trades"):
            raise InputError(unknown("mode", mode, ["PGD", "TRADES"]))
        self._trades_beta = beta if mode.lower() == "trades" else None
        settings["awp"], settings["awp_warmup_epochs"] = gamma, warmup
        settings.setdefault("ema", _EMA)
        super().__init__(classifier, attack, eps=eps, verbose=verbose, **settings)

    @spelt_out
    def fit_generator(  # type: ignore[override]
        self,
        generator: DataGenerator | DataLoader,
        validation_data: Pair | None = None,
        nb_epochs: int = 20,
        scheduler: LRScheduler | None = None,
        **settings: Unpack[FurtherFitArguments],
    ) -> None:
        super().fit_generator(generator, nb_epochs, validation_data=validation_data, scheduler=scheduler, **settings)
