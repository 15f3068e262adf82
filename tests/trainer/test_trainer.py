import dataclasses
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tokenmill as tm

FROZEN = Path(__file__).parents[1] / "frozen" / "trainer-v1"
ROWS = [{"x": [n / 10, 1.0], "target": n % 2, "row": n} for n in range(10)]
BATCH = {"x": torch.tensor([[0.5, 1.0], [1.0, 0.0]]), "target": torch.tensor([0, 1])}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.2), nn.Linear(2, 2))
        with torch.no_grad():
            self.layers[1].weight.copy_(torch.eye(2))
            self.layers[1].bias.zero_()

    def forward(self, x, target, scale=1):
        pred = self.layers(x.to(self.layers[1].weight.dtype)) * scale
        return {"pred": pred, "loss": nn.functional.cross_entropy(pred, target)}


def table(batch_size=4, **options):
    return tm.TorchDataLoader(tm.DataSet(ROWS), batch_size, **options)


def trainer(loader=None, model=None, **options):
    model = model or Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = table() if loader is None else loader
    return tm.Trainer(model, loader, optimizer, **{"n_epochs": 2, "seed": 0, **options})


def having(**methods):
    return type("Custom", (Net,), methods)()


def refused(message):
    return pytest.raises(tm.TokenmillError, match=message)


class Record(tm.Callback):
    def __init__(self):
        self.rows, self.losses, self.rates = [], [], []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.rows += indices or []

    def on_step_end(self, trainer):
        self.losses.append(trainer.loss)


class Scripted(tm.Metric):
    """Reports `values` in turn."""

    def __init__(self, *values):
        self.values = iter(values)

    def update(self):
        pass

    def get_metric(self):
        return {"v": next(self.values)}


def watching(*values, **options):
    metrics = {"m": Scripted(*values)}
    return trainer(evaluate_dataloaders=[BATCH], metrics=metrics, monitor="v#m", **options)


def test_keywords_take_every_field_and_other_batches_arrive_whole():
    seen = []

    def keep(self, *, x=None, **rest):
        seen.append(sorted(rest))
        return {"loss": torch.zeros(())}

    def whole(self, batch):
        seen.append(type(batch))
        return dataclasses.make_dataclass("Output", ["loss"])(torch.zeros(()))

    model = having(keep=keep, whole=whole)
    tm.Evaluator(model, table(10), evaluate_fn="keep").run()
    tm.Evaluator(model, [(1, 2)], evaluate_fn="whole").run()
    tm.Evaluator(model, [BATCH], evaluate_fn="whole", model_wo_auto_param_call=True).run()
    assert seen == [["row", "target"], tuple, dict]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, x, label: {}, r"needs \['label'\], but only \['x', 'target', 'row'\]"),
        (lambda self, *inputs: {}, r"takes \*inputs by position"),
        (lambda self, x: x, "returned a Tensor"),
        (lambda self, x: {"pred": x}, "no 'loss'"),
        (lambda self, x: {"loss": x}, "one number"),
        (lambda self, x: {"loss": x.sum() / 0}, "step 1 is inf"),
    ],
)
def test_a_bad_step_is_explained_with_its_rows(step, message, caplog):
    with refused(message):
        trainer(model=having(train_step=step)).run()
    assert "rows [0, 1, 2, 3]" in caplog.text


def test_mappings_rename_items_and_outputs():
    model = having(evaluate_step=lambda self, x: (x,))
    evaluator = tm.Evaluator(
        model,
        [tuple(BATCH.values())],
        {"m": tm.Accuracy()},
        input_mapping={"_0": "x", "_1": "target"},
        output_mapping={"_0": "pred"},
    )
    assert evaluator.run() == {"acc#m": 0.0}


def test_a_metric_refuses_two_objects_of_one_name_before_training():
    metrics = {"m": tm.Accuracy()}
    same = having(evaluate_step=lambda self, target: {"pred": target, "target": target})
    assert tm.Evaluator(same, [BATCH], metrics).run() == {"acc#m": 1.0}
    other = having(evaluate_step=lambda self, target: {"pred": target, "target": target + 1})
    run = trainer(model=other, evaluate_dataloaders=[BATCH], metrics=metrics)
    with refused("'target', which the batch and the model's output both hold"):
        run.run()
    assert run.global_steps == 0


def test_loaders_without_metrics_report_their_loss():
    run = trainer(evaluate_dataloaders={"dev": [BATCH]})
    run.run()
    assert run.history[-1]["loss#dev"] == pytest.approx(run.model.eval()(**BATCH)["loss"].item())


def test_a_monitor_must_match_exactly():
    for options in {"monitor": "acc"}, {"callbacks": tm.EarlyStopCallback("acc")}:
        run = trainer(evaluate_dataloaders=[BATCH], metrics={"m": tm.Accuracy()}, **options)
        with refused("Did you mean acc#m"):
            run.run()
        assert run.global_steps == 0


def test_watching_for_the_largest_loss_draws_a_warning(caplog):
    options = {"evaluate_dataloaders": {"dev": [BATCH]}, "monitor": "loss#dev"}
    trainer(callbacks=tm.LoadBestModelCallback(), larger_better=False, **options)
    assert not caplog.text
    trainer(callbacks=tm.LoadBestModelCallback(), **options)
    assert "larger_better=False" in caplog.text


def test_a_complete_run_says_so_and_goes_on_with_more_epochs(caplog):
    run = trainer()
    run.run()
    assert not caplog.text
    run.run()
    assert "raise n_epochs" in caplog.text
    run.n_epochs += 1
    run.run()
    assert run.global_steps == 9


def test_evaluation_during_a_run_can_be_cut_short():
    batches = [BATCH, {**BATCH, "scale": 9}]
    run = trainer(evaluate_dataloaders=batches)
    run.run(num_eval_batch_per_dl=1)
    assert run.history[-1]["loss"] == run.evaluator.run(1)["loss"] != run.evaluator.run()["loss"]


def test_progress_is_drawn_only_on_a_terminal(capsys, monkeypatch):
    def drawn(**options):
        watching(0.5, 0.25, **options).run(num_eval_sanity_batch=0)
        out, err = capsys.readouterr()
        assert not out
        return err

    monkeypatch.setattr("tokenmill.tables.progress._REFRESH_SECONDS", 0)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert drawn() == ""
    for name, value in ("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "120"):
        monkeypatch.setenv(name, value)
    stderr, shown = sys.stderr, drawn()
    assert all(part in shown for part in ("Epoch 2, loss 0.", "v#m 0.5000", "6/6", "Scoring"))
    assert sys.stderr is stderr
    assert drawn(progress_bar=None) == ""


def test_evaluation_restores_each_modules_mode():
    model = Net()
    model.layers[0].eval()
    tm.Evaluator(model, [BATCH]).run()
    assert [module.training for module in model.modules()] == [True, True, False, True]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"n_epochs": 5, "evaluate_every": -2}, [6, 12, 15]),
        ({"evaluate_every": 4}, [4, 6]),
        ({"evaluate_every": 3, "accumulation_steps": 2}, [2, 4]),
        ({"evaluate_every": lambda t: t.global_steps == 1}, [1, 6]),
        ({"n_batches": 7}, [3, 6, 7]),
        ({"n_batches": 4, "accumulation_steps": 2}, [2, 3]),
    ],
)
def test_when_evaluation_happens(options, steps):
    loader = table(shuffle=True)
    run = trainer(loader, evaluate_dataloaders=loader, **options)
    run.run()
    assert [entry["step"] for entry in run.history] == steps
    assert run.n_steps == steps[-1]


def test_events_come_in_the_documented_order(tmp_path):
    events = [name for name in vars(tm.Callback) if name.startswith("on_")]
    seen = []
    methods = {name: lambda *_, name=name: seen.append(name[3:]) for name in events}
    callbacks = [type("All", (tm.Callback,), methods)(), tm.CheckpointCallback(tmp_path, 1)]
    options = {"n_epochs": 1, "accumulation_steps": 2, "evaluate_dataloaders": [BATCH]}
    trainer([BATCH] * 2, callbacks=callbacks, **options).run()
    batch = "train_batch_begin before_backward after_backward"
    assert " ".join(seen) == (
        "after_trainer_initialized sanity_check_begin sanity_check_end train_begin "
        f"train_epoch_begin {batch} train_batch_end {batch} before_optimizers_step "
        "after_optimizers_step train_batch_end train_epoch_end evaluate_begin evaluate_end "
        "step_end save_checkpoint train_end"
    )
    page = (Path(__file__).parents[2] / "docs" / "reference" / "trainer.md").read_text()
    assert [name for name in events if f"`{name}" not in page] == []


def test_loss_weight_makes_accumulation_a_mean_over_tokens():
    def step(self, x):
        return {"loss": self.layers[1].bias[0] + x.mean(), "loss_weight": x.numel()}

    batches = [{"x": torch.full((1, size), 4.0 / max(size, 1))} for size in (1, 0, 4)]
    run = trainer(batches, having(train_step=step), accumulation_steps=3, n_epochs=1)
    run.run()
    assert run.loss == pytest.approx(8 / 5)
    assert run.model.layers[1].bias.grad.tolist() == pytest.approx([1, 0])


def test_early_stop_and_top_k_survive_a_resume(tmp_path):
    def build(*values, n_epochs):
        saver = tm.CheckpointCallback(tmp_path, topk=2, last=True)
        callbacks = [saver, tm.EarlyStopCallback(patience=3)]
        return watching(*values, n_epochs=n_epochs, callbacks=callbacks), saver

    build(1, 5, float("nan"), n_epochs=3)[0].run(num_eval_sanity_batch=0)
    with refused("holds checkpoints already"):
        build(n_epochs=9)[0].run(num_eval_sanity_batch=0)
    for values in (4, 2, 9), ():  # The second time, it has stopped already.
        run, saver = build(*values, n_epochs=9)
        run.run(num_eval_sanity_batch=0, resume_from=tmp_path)
        assert run.cur_epoch_idx == 5
        assert [path.name for path in saver.best] == ["step-00000006", "step-00000012"]
    assert sorted(os.listdir(tmp_path)) == [f"step-{step:08d}" for step in (6, 12, 15)]


def test_linear_warm_up_and_a_scheduler_that_watches():
    run = watching(1, 2, larger_better=False)
    (optimizer,), rates = run.optimizers, []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
    run.callbacks += [
        tm.WarmupCallback(2, "linear"),
        tm.LRSchedCallback(plateau, "evaluation", monitor="v#m"),
    ]
    run.run(num_eval_sanity_batch=0)
    assert rates == pytest.approx([0.05, 0.1, 0.08, 0.06, 0.04, 0.02])
    assert optimizer.param_groups[0]["lr"] == 0.05


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": torch.rand(2), "target": n % 2} for n in range(10))


def plain(**options):
    rows = [{**row, "x": torch.tensor(row["x"])} for row in ROWS]
    return torch.utils.data.DataLoader(rows, 4, shuffle=True, **options)


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (plain, {}),
        (lambda: plain(generator=torch.Generator().manual_seed(3)), {}),
        (lambda: torch.utils.data.DataLoader(Stream(), 4), {}),
        (lambda: [BATCH] * 3, {"fp16": True}),
    ],
)
def test_other_loaders_resume_to_the_same_losses(loader, options, tmp_path):
    whole, rest = Record(), Record()
    saver = tm.CheckpointCallback(tmp_path, every_n_batches=4)
    trainer(loader(), callbacks=[whole, saver], n_batches=7, **options).run()
    trainer(loader(), callbacks=rest, n_batches=7, **options).run(resume_from=tmp_path)
    assert rest.losses == whole.losses[4:]
    assert len(set(whole.losses)) > 4


def test_a_resume_on_another_batch_size_sees_each_row_once(tmp_path):
    record = Record()
    first = trainer(table(4, shuffle=True), n_batches=1, callbacks=record)
    first.run()
    first.save_checkpoint(tmp_path)
    trainer(table(5, shuffle=True), n_epochs=1, callbacks=record).run(resume_from=tmp_path)
    assert sorted(record.rows) == list(range(10)) != record.rows
    with refused("another kind of loader"):
        trainer([BATCH]).run(resume_from=tmp_path)


def test_a_callback_keeps_state_and_its_save_waits_for_the_step(tmp_path):
    state = {1: (np.arange(2), float("-inf")), "t": torch.ones(2, dtype=torch.bfloat16), "n": None}

    class Mine(tm.Callback):
        def on_after_backward(self, trainer):
            trainer.save_checkpoint(tmp_path / "mine")

        def on_save_checkpoint(self, trainer):
            return state

        def on_load_checkpoint(self, trainer, states):
            self.states = states

    trainer(callbacks=Mine(), n_batches=2).run()
    saved = repr(state)
    state["n"] = object()
    with refused("cannot hold a object"):
        trainer(callbacks=Mine()).run()
    later = trainer(callbacks=Mine())
    later.load_checkpoint(tmp_path / "mine")
    assert (later.global_steps, repr(later.callbacks[0].states)) == (2, saved)
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.parametrize("event", ["on_after_backward", "on_after_optimizers_step"])
def test_a_save_on_an_exception_is_of_a_whole_step_or_is_declined(event, tmp_path, caplog):
    def interrupt(self, trainer, *_):
        if trainer.global_forward_batches >= 4:  # In the second batch of the third step.
            raise KeyboardInterrupt

    def save(self, trainer, exception):
        trainer.save_checkpoint(tmp_path)

    whole, rest, options = Record(), Record(), {"accumulation_steps": 2, "n_batches": 8}
    breaking = type("Breaking", (tm.Callback,), {event: interrupt, "on_exception": save})()
    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=breaking, **options).run()
    if event == "on_after_optimizers_step":
        assert "No checkpoint is saved" in caplog.text and not os.listdir(tmp_path)
    else:
        trainer(callbacks=whole, **options).run()
        trainer(callbacks=rest, **options).run(resume_from=tmp_path)
        assert rest.losses == whole.losses[2:]


@pytest.mark.parametrize("event", ["on_after_backward", "on_after_optimizers_step"])
def test_going_on_after_an_interrupt_is_exact_or_says_that_it_is_not(event, tmp_path, caplog):
    interrupts = [KeyboardInterrupt]

    def interrupt(self, trainer, *_):
        if trainer.global_forward_batches >= 4 and interrupts:
            raise interrupts.pop()

    whole, seen, options = Record(), Record(), {"accumulation_steps": 2, "n_batches": 8}
    run = trainer(
        callbacks=[type("Breaking", (tm.Callback,), {event: interrupt})(), seen], **options
    )
    with pytest.raises(KeyboardInterrupt):
        run.run()
    run.save_checkpoint(tmp_path)
    run.run()
    torn = event == "on_after_optimizers_step"
    assert caplog.text.count("may apply its batches twice") == 2 * torn
    if not torn:
        trainer(callbacks=whole, **options).run()
        assert seen.losses == whole.losses


def test_checkpoints_are_whole_and_hold_no_pickle(tmp_path):
    folder, run = tmp_path / "saved", trainer()
    run.save_checkpoint(folder)
    folder.rename(tmp_path / ".saved.next")  # As a kill between the two renames leaves it.
    run.load_checkpoint(folder)
    run.save_checkpoint(folder)
    with refused("holds other files"):
        run.save_checkpoint(tmp_path)
    np.savez(folder / "arrays.npz", **{"0": np.array([{}])})
    with refused("damaged"):
        run.load_checkpoint(folder)
    (folder / "arrays.npz").write_bytes(b"PK\3\4")
    with refused("damaged"):
        run.load_checkpoint(folder)
    with refused("holds no checkpoint"):
        run.load_checkpoint(tmp_path / "absent")


def test_the_frozen_checkpoint_has_its_values_and_a_later_one_is_refused(tmp_path):
    run = trainer()
    run.load_checkpoint(FROZEN)
    assert (run.global_steps, run.cur_epoch_idx, run.seed) == (2, 0, 0)
    assert run.model.layers[1].bias.tolist() == pytest.approx([0.176092, -0.176092], abs=1e-6)
    state = shutil.copytree(FROZEN, tmp_path / "later") / "state.json"
    state.write_text(state.read_text().replace('"version": 1', '"version": 2', 1))
    with refused("has version 2.*Upgrade"):
        run.load_checkpoint(state.parent)


def test_the_frozen_checkpoint_resumes():
    record = Record()
    run = trainer(callbacks=record, n_epochs=1)
    run.run(resume_from=FROZEN)
    assert record.rows == [8, 9]
    assert [state["step"] for state in run.optimizers[0].state.values()] == [3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"driver": "jax"}, "backend='jax'"),
        ({"driver": "paddle"}, "cannot train"),
        ({"device": "abacus"}, "cannot be used"),
        ({"evaluate_every": 0}, "evaluate_every is 0"),
        ({"train_fn": "fit"}, "no method fit"),
        ({"loader": iter([BATCH])}, "more than once"),
        ({"loader": tm.DataSet(ROWS)}, "A DataSet was given"),
        ({"loader": []}, "no batch 1 in epoch 1"),
        ({"metrics": {"m": tm.Accuracy()}}, "need evaluate_dataloaders"),
        ({"evaluate_dataloaders": []}, "No batch came"),
        ({"callbacks": tm.EarlyStopCallback()}, "nothing to watch"),
        ({"callbacks": type("C", (tm.Callback,), {"on_epoch_end": id})()}, "on_train_epoch_end"),
    ],
)
def test_bad_arguments(options, message):
    with refused(message):
        trainer(**options).run()


def test_a_fused_optimizer_resumes_on_weights_with_channels_last(tmp_path):
    def run(batches, resume_from=None):
        torch.manual_seed(0)
        model, images = nn.Conv2d(3, 4, 2), torch.randn(5, 3, 4, 4)
        model.to(memory_format=torch.channels_last)
        model.train_step = lambda x: {"loss": model(images).square().mean()}
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
        made = tm.Trainer(model, table(), optimizer, n_batches=batches)
        made.run(resume_from=resume_from)
        return made

    run(2).save_checkpoint(tmp_path)
    assert torch.equal(run(4, tmp_path).model.weight, run(4).model.weight)
