import json
import random
import re
import sys

import pytest
from guide_runner import run_page

import tokenmill as tm
from tokenmill.experiments import registry


def reviews(name, classes, count):
    """Half of the ids tell the label. One review in 50 is too long for the last bucket."""
    draw = random.Random(f"{name} {count}")
    first = {"topic": 100, "mood": 200}[name]
    for number in range(count):
        label, length = draw.randrange(classes), 70 if number % 50 == 49 else draw.randint(6, 40)
        telling = range(first + 10 * label, first + 10 * label + 10)
        ids = [draw.choice(telling if place % 2 else range(1, 100)) for place in range(length)]
        yield {"ids": ids, "label": label}


def steps(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: x for k, x in line.items() if "loss" in k} for line in lines if "lr" in line]


def test_two_tasks_train_beside_an_evaluator_and_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, classes in (("topic", 4), ("mood", 2)):
        tm.write_tfrecords(f"data/{name}-train@2", reviews(name, classes, 500))
        tm.write_tfrecords(f"data/{name}-dev", reviews(name, classes, 100))

    shown, trained, resumed = run_page("docs/migrating/lingvo.md", tmp_path)

    for task in ("topic", "mood"):
        assert f"tasks.{task}.data.bucket_batch_limit : [64, 16]\n" in shown
        assert f"tasks.{task}.model.hidden : 32\n" in shown
        assert re.search(f"in {task}, of .* records read .* were too long", trained)
    assert "\ntrain.lr : 0.03\n" in shown
    scores = (tmp_path / "scores.txt").read_text()
    followed = re.findall(r"step (\d+)  valid/(\w+) .*accuracy ([\d.]+)", scores)
    assert {x[:2] for x in followed} == {(n, x) for n in ("100", "200") for x in ("topic", "mood")}
    assert all(float(accuracy) > 0.95 for *_, accuracy in followed)
    assert "Resuming after step 200" in resumed

    registry.experiment_names()  # The built-in ones register once, so not into the copy.
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    monkeypatch.setattr(sys, "path", list(sys.path))
    registry.import_modules(["reviews.py"])
    changes = [(tmp_path / "params.txt").read_text(), "tasks.mood.train.lr=0.05", "train.steps=300"]
    tm.run_experiment("text.reviews.TopicAndMood", "unbroken", changes)
    parts, whole = steps(tmp_path / "run"), steps(tmp_path / "unbroken")
    assert len(whole) == 300
    assert parts == [pytest.approx(step, rel=1e-3) for step in whole]
    assert sum("loss/topic" in step for step in whole) == pytest.approx(200, abs=30)
