"""Each driver against its framework: that of TOKENMILL_FRAMEWORK, or else torch and Paddle."""

import os
from importlib import import_module

import numpy as np
import pytest

import tokenmill as tm

CHOSEN = os.environ.get("TOKENMILL_FRAMEWORK")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(22, 3)).astype("float32")
Y = (X @ [1, -2, 0.5] > 0).astype("int64")
START = RANDOM.normal(size=(3, 1)).astype("float32")


class Kit:
    """A linear model with a squared error, whose gradient NumPy can check."""

    def __init__(self, name):
        self.name, self.library = name, import_module(name)

    def model(self, dropout=0.0, width=1):
        nn, name = self.library.nn, self.name

        class Line(nn.Layer if name == "paddle" else nn.Module):
            def __init__(self):
                super().__init__()
                self.drop = nn.Dropout(dropout)
                self.line = nn.Linear(
                    3, width, **{"bias_attr" if name == "paddle" else "bias": False}
                )

            def train_step(self, x, y):
                error = self.line(self.drop(x)).reshape([-1]) - y
                return {"loss": (error * error).mean()}

            def evaluate_step(self, x):
                return {"pred": self.line(self.drop(x)).reshape([-1]) > 0}

        model, start = Line(), START.repeat(width, 1)
        if name == "paddle":
            model.line.weight.set_value(start)
        elif name == "jittor":
            model.load_parameters({"line.weight": start.T.copy()})
        else:
            model.load_state_dict({"line.weight": self.library.tensor(start.T.copy())})
        return model

    def optimizer(self, kind, model, lr=0.1):
        if self.name == "paddle":
            return getattr(self.library.optimizer, kind)(lr, parameters=model.parameters())
        return getattr(self.library.optim, kind)(model.parameters(), lr=lr)

    def loader(self, batch_size, **options):
        rows = tm.DataSet({"x": list(X), "y": list(Y * np.float32(2) - 1), "target": Y.tolist()})
        rows.set_pad("y", dtype="float32")
        return tm.DataLoader(rows, batch_size, backend=self.name, **options)

    def trainer(self, kind="SGD", batch_size=22, dropout=0.0, shuffle=False, **options):
        model = self.model(dropout)
        loader = self.loader(batch_size, shuffle=shuffle)
        return tm.Trainer(model, loader, self.optimizer(kind, model), **options)


@pytest.fixture(params=[CHOSEN] if CHOSEN else ["torch", "paddle"])
def kit(request):
    if request.param == "jax":
        pytest.skip("JAX gets batches only")
    return Kit(request.param)


def weights(trainer):
    return np.array(trainer.model.line.weight.detach().numpy()).ravel()


def gradient(at):
    return 2 * X.T @ (X @ at - (2 * Y - 1)) / len(X)


class Losses(tm.Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, trainer):
        self.seen.append(trainer.loss)


def test_it_learns_and_scores_without_dropout(kit):
    sets = {"dev": kit.loader(5), "test": kit.loader(22)}
    trainer = kit.trainer(
        "Adam", 8, 0.2, n_epochs=12, evaluate_dataloaders=sets, metrics={"m": tm.Accuracy()}
    )
    trainer.run()
    accuracy = round(((X @ weights(trainer) > 0) == Y).mean(), 6)
    assert trainer.history[-1] == {
        "epoch": 12,
        "step": 36,
        "acc#m#dev": accuracy,
        "acc#m#test": accuracy,
    }
    best, start = np.linalg.lstsq(X, 2 * Y - 1, rcond=None)[0], START.ravel()
    assert np.linalg.norm(weights(trainer) - best) < np.linalg.norm(start - best) / 4


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_accumulating_uneven_batches_equals_one_batch(kit, kind):
    whole = kit.trainer(kind, n_epochs=3)
    parts = kit.trainer(kind, 9, n_epochs=3, accumulation_steps=4)  # 9, 9 and 4 samples.
    whole.run()
    parts.run()
    assert parts.loss == pytest.approx(whole.loss, rel=1e-5)
    assert weights(parts) == pytest.approx(weights(whole), abs=1e-5)


@pytest.mark.parametrize(
    ("callback", "change"),
    [
        (tm.GradClipCallback(0.5), lambda g: g * 0.5 / np.linalg.norm(g)),
        (tm.GradClipCallback(100), lambda g: g),
        (tm.GradClipCallback(0.5, "value"), lambda g: g.clip(-0.5, 0.5)),
        (tm.WarmupCallback(4), lambda g: g / 4),
    ],
)
def test_clipping_and_warm_up_give_the_computed_step(kit, callback, change):
    trainer = kit.trainer(batch_size=12, accumulation_steps=2, n_epochs=1, callbacks=callback)
    trainer.run()
    start = START.ravel()
    assert np.abs(gradient(start)).max() > 0.5
    assert weights(trainer) == pytest.approx(start - 0.1 * change(gradient(start)), abs=1e-5)
    assert trainer.driver.rates() == pytest.approx([0.1])


def scheduled(kit, model):
    if kit.name == "paddle":
        scheduler = kit.library.optimizer.lr.ExponentialDecay(0.1, 0.9)
        return kit.optimizer("Adam", model, scheduler), scheduler
    optimizer = kit.optimizer("Adam", model)
    home = kit.library if kit.name == "jittor" else kit.library.optim
    return optimizer, home.lr_scheduler.ExponentialLR(optimizer, 0.9)


def test_a_resume_from_any_step_gives_the_same_losses(kit, tmp_path):
    def run(*callbacks, seed, resume_from=None):
        model, losses = kit.model(dropout=0.3), Losses()
        optimizer, scheduler = scheduled(kit, model)
        trainer = tm.Trainer(
            model,
            kit.loader(4, shuffle=True),
            optimizer,
            n_epochs=2,
            accumulation_steps=2,
            evaluate_dataloaders=kit.loader(22),
            evaluate_every=4,
            monitor="loss",
            larger_better=False,
            callbacks=[
                losses,
                tm.LRSchedCallback(scheduler),
                tm.WarmupCallback(0.5, "linear"),
                tm.LoadBestModelCallback(),
                *callbacks,
            ],
            seed=seed,
        )
        trainer.run(resume_from=resume_from)
        return losses.seen, trainer.history, weights(trainer).tolist()

    losses, *end = run(tm.CheckpointCallback(tmp_path, every_n_batches=1), seed=1)
    assert len(losses) == 6
    assert run(seed=2)[0] != losses
    for step in range(1, 7):
        assert run(seed=2, resume_from=tmp_path / f"step-{step:08d}") == (losses[step:], *end)


def test_the_best_weights_are_a_copy_and_come_back(kit):
    once = kit.trainer(n_epochs=1)
    once.run()
    worst = tm.LoadBestModelCallback("loss", larger_better=True)
    trainer = kit.trainer(n_epochs=4, evaluate_dataloaders=kit.loader(22), callbacks=worst)
    trainer.run()
    assert weights(trainer) == pytest.approx(weights(once))


def test_a_model_of_another_shape_is_refused(kit, tmp_path):
    kit.trainer().save_model(tmp_path)
    model = kit.model(width=2)
    trainer = tm.Trainer(model, kit.loader(4), kit.optimizer("SGD", model))
    with pytest.raises(tm.TokenmillError, match=r"line\.weight is \[.*in the checkpoint"):
        trainer.load_model(tmp_path)


@pytest.mark.parametrize("training", [True, False])
def test_evaluation_weighs_the_loss_and_restores_the_mode(kit, training):
    model = kit.model(dropout=0.5)
    model.train() if training else model.eval()
    expected = ((X @ START.ravel() - (2 * Y - 1)) ** 2).mean()
    numpy_batches = [
        {"x": X[part], "y": (2 * Y[part] - 1).astype("float32")}
        for part in (slice(20), slice(20, 22))
    ]
    for loader in kit.loader(9, drop_last=True), numpy_batches:
        assert tm.Evaluator(model, loader).run() == {"loss": pytest.approx(expected, rel=1e-5)}
    assert (model.is_training() if kit.name == "jittor" else model.training) == training


def test_paddles_own_loader_resumes_to_the_same_losses(kit, tmp_path):
    if kit.name != "paddle":
        pytest.skip("only Paddle's loader shuffles on a thread")

    def run(*callbacks, resume_from=None):
        model, losses = kit.model(), Losses()
        rows = [{"x": x, "y": x.sum()} for x in X]
        loader = kit.library.io.DataLoader(rows, batch_size=4, shuffle=True)
        optimizer = kit.optimizer("SGD", model)
        trainer = tm.Trainer(model, loader, optimizer, n_epochs=3, callbacks=[losses, *callbacks])
        trainer.run(resume_from=resume_from)
        return losses.seen

    losses = run(tm.CheckpointCallback(tmp_path, every_n_batches=10))
    assert run(resume_from=tmp_path) == losses[10:]


def test_a_stream_in_paddles_own_loader_needs_no_length(kit):
    if kit.name != "paddle":
        pytest.skip("only Paddle's loader refuses len() with a ValueError")

    class Stream(kit.library.io.IterableDataset):
        def __iter__(self):
            return ({"x": x, "y": x.sum()} for x in X)

    model, loader = kit.model(), kit.library.io.DataLoader(Stream(), batch_size=11)
    optimizer = kit.optimizer("SGD", model)
    trainer = tm.Trainer(model, loader, optimizer, n_epochs=2, evaluate_dataloaders=loader)
    trainer.run()
    assert [entry["step"] for entry in trainer.history] == [2, 4]
