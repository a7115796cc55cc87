"""``AdversarialLoss`` in a plain loop and in Lightning, against the trainers."""

import copy
import io

import pytest
import torch
from support import adam, close, convnet, flat_weights, mlp, same_state, sgd, trained, wrap
from test_guard import EPS, prone
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from art_flat import AdversarialLoss, InputError, RobustnessWarning, evaluate
from art_flat.methods import METHODS

ONE_UPDATE = [name for name, kind in METHODS.items() if kind().updates() == 1]
SHORT = {"eps": 0.1, "seed": 0, "guard": None}


@pytest.fixture
def few(digits):
    return torch.tensor(digits[0][:96]), torch.tensor(digits[1][:96])


def batches(x, y, size=32, epochs=1):
    return list(zip(x.split(size), y.split(size), strict=True)) * epochs


def train(adversarial, optimizer, data, *, parts=1, autocast=None, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for x, y in data:
        for index, part in enumerate(zip(x.chunk(parts), y.chunk(parts), strict=True)):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = adversarial(*part)
            if index == 0:
                optimizer.zero_grad()
            scaler.scale(loss / parts).backward()
        scaler.step(optimizer)
        scaler.update()
    return flat_weights(adversarial.model)


@pytest.mark.parametrize("name", ONE_UPDATE)
def test_a_plain_loop_gives_the_trainers_weights(few, name):
    settings = {key: 2 for key in ("steps", "m") if key in METHODS[name].model_fields} | {"ratio": 0.75}
    model = convnet(dropout=0.1)
    adversarial = AdversarialLoss(model, name, total_steps=6, steps_per_epoch=3, eps_ramp_steps=3, **SHORT, **settings)
    stream = torch.get_rng_state()
    ours = train(adversarial, sgd(model.parameters()), batches(*few, epochs=2))
    assert torch.equal(torch.get_rng_state(), stream) and all(weight.is_contiguous() for weight in model.parameters())
    classifier = wrap(convnet(dropout=0.1))
    close(ours, trained(classifier, *few, name, epochs=2, eps_ramp_epochs=1, fit={"shuffle": False}, **settings), 2e-4)
    close(list(model.buffers()), list(classifier.model.buffers()), 2e-4)


@pytest.mark.parametrize("name", ["flat", "yopo"])
def test_accumulation_and_a_scaler_under_autocast(few, name):
    model, scaler = convnet(), torch.amp.GradScaler("cpu", init_scale=2.0**12)
    adversarial = AdversarialLoss(model, name, eps_ramp_steps=3, accumulate=2, **SHORT)
    ours = train(adversarial, sgd(model.parameters()), batches(*few), parts=2, autocast=torch.float16, scaler=scaler)
    settings = {"accumulate": 2, "eps_ramp_epochs": 1, "fit": {"shuffle": False}}
    half, full = (trained(wrap(convnet()), *few, name, precision=one, **settings) for one in ("float16", "float32"))
    assert (ours - half).norm() < 0.02 * (half - flat_weights(convnet())).norm() and not torch.equal(ours, full)


def test_the_users_autocast_reaches_the_layers_but_not_the_loss(few):
    model, seen = mlp(), []
    adversarial = AdversarialLoss(model, **SHORT)
    adversarial(*few)
    model[1].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert adversarial(*few).dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    assert seen[-1] == torch.bfloat16


@pytest.mark.parametrize("name", ["flat", "liet"])
def test_the_state_resumes_exactly(digits, name):
    x, y = map(torch.tensor, digits)
    data = batches(x[:400], y[:400], 16, epochs=2)

    def fresh(seed):
        model = convnet(dropout=0.1)
        optimizer = adam(model.parameters())
        settings = {"total_steps": 50, "steps_per_epoch": 25, "probe_data": digits, "optimizer": optimizer}
        return model, optimizer, AdversarialLoss(model, name, eps=0.1, seed=seed, **settings)

    whole, first, second = fresh(0), fresh(0), fresh(1)
    train(whole[2], whole[1], data)
    train(first[2], first[1], data[:23])
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    train(second[2], second[1], data[23:])
    same_state(second[0].state_dict(), whole[0].state_dict())
    assert second[2].probes == whole[2].probes != []


@pytest.mark.parametrize("name", ["flat", "yopo"])
def test_a_call_without_gradients_changes_nothing(few, name):
    def run(validating):
        model = convnet()
        adversarial, optimizer = AdversarialLoss(model, name, **SHORT), sgd(model.parameters())
        for batch in batches(*few):
            if validating:
                with torch.inference_mode():
                    x, y = (part.clone() for part in batch)
                    assert adversarial(x, y) > nn.functional.cross_entropy(model.eval()(x), y)
                model.train()
            train(adversarial, optimizer, [batch])
        return flat_weights(model)

    assert torch.equal(run(True), run(False))


def test_the_guard_prevents_a_collapse(digits):
    x, y = map(torch.tensor, digits)
    classifier = prone()
    adversarial = AdversarialLoss(classifier.model, "fgsm", eps=EPS, total_steps=990, seed=0)
    order = torch.Generator().manual_seed(0)
    data = [(x[rows], y[rows]) for _ in range(45) for rows in torch.randperm(1400, generator=order).split(64)]
    train(adversarial, classifier.optimizer, data)
    adversarial.finish()
    kinds = [event["kind"] for event in adversarial.events]
    assert "alarm" in kinds and "rollback" not in kinds
    report = evaluate(classifier, x[1400:], y[1400:], eps=EPS, attacks="pgd-50", checks=False, verbose=False)
    assert report.robust > 0.25


def test_given_the_optimizer_it_rolls_back(digits):
    x, y = map(torch.tensor, digits)
    model = mlp()
    adversarial = AdversarialLoss(model, "fgsm", eps=0.05, eps_ramp_steps=0, seed=0)
    adversarial.optimizer = optimizer = adam(model.parameters())
    data = batches(x[:1280], y[:1280], epochs=5)
    train(adversarial, optimizer, data[:140])
    healthy = flat_weights(model), copy.deepcopy(optimizer.state_dict()["state"])
    train(adversarial, optimizer, data[140:141])
    model[3].weight.data.neg_()
    while not adversarial.events:
        adversarial(*data[0])
    assert [event["kind"] for event in adversarial.events] == ["alarm", "rollback"]
    close((flat_weights(model), optimizer.state_dict()["state"]), healthy, 0)


def test_finish_warns_of_a_model_that_is_not_robust(few):
    adversarial = AdversarialLoss(mlp(), eps=0.1)
    adversarial(*few)
    with pytest.warns(RobustnessWarning) as caught:
        caveats = adversarial.finish()
    assert caveats[0].kind == caught[0].message.kind == "not-robust" and caught[0].filename == __file__


def test_one_logit_with_the_labels_that_its_loss_takes(few):
    x, y = few[0], few[1] % 2
    model = mlp(1)
    expected = nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y.float())
    for labels in (y, y.float(), y.float()[:, None]):
        close(AdversarialLoss(model, "fgsm", eps=0)(x, labels), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "free"}, "several updates"),
        ({"method": "pgd", "step": 3}, "Did you mean 'steps'"),
        ({"eps": 8}, "8/255"),
        ({"clip_values": (0.5, 1)}, "outside clip_values"),
    ],
)
def test_mistakes_are_named(few, settings, message):
    with pytest.raises(InputError, match=message):
        AdversarialLoss(mlp(), **{"eps": 0.1} | settings)(*few)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_validates_and_resumes(few):
    import lightning

    class Robust(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convnet()
            self.adversarial = AdversarialLoss(
                self.net, eps=0.1, seed=0, eps_ramp_steps=6, accumulate=2, steps_per_epoch=3
            )

        def training_step(self, batch, index):
            return self.adversarial(*batch)

        def validation_step(self, batch, index):
            self.log("val_loss", self.adversarial(*batch))

        def configure_optimizers(self):
            self.adversarial.optimizer = sgd(self.parameters())
            return self.adversarial.optimizer

    def fit(epochs, **options):
        module, loader = Robust(), DataLoader(TensorDataset(*few), 16)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", accumulate_grad_batches=2, **quiet)
        trainer.fit(module, loader, loader, **options)
        return module, trainer.checkpoint_callback.best_model_path

    resumed, _ = fit(3, ckpt_path=fit(1)[1])
    expected = trained(wrap(convnet()), *few, epochs=3, accumulate=2, eps_ramp_epochs=2, fit={"shuffle": False})
    close(flat_weights(resumed.net), expected, 2e-4)
