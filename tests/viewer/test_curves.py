import json
import math
import random

import pytest

from tokenmill.viewer.curves import Curves

ALL = "step", -math.inf, math.inf


def lines(losses, first=1):
    return "".join(json.dumps({"step": n, "loss": x}) + "\n" for n, x in enumerate(losses, first))


def test_thinning_keeps_every_spike_and_a_zoom_has_every_step(tmp_path):
    draw = random.Random(0)
    losses = [3 + draw.gauss(0, 0.01) for _ in range(50_001)]
    spikes = [30, 40, 20_000, 49_990]
    for step in spikes:
        losses[step - 1] = 4 + step / 1e5
    (path := tmp_path / "metrics.jsonl").write_text(lines(losses))
    found = (curves := Curves(path)).described(*ALL)
    assert sorted(mark["step"] for mark in found["marks"]) == spikes
    shown = found["curves"]["loss"]["step"]
    assert len(shown) < 1500 and {1, 50_001, *spikes} <= set(shown)
    assert curves.described("step", 100, 200)["curves"]["loss"]["y"] == pytest.approx(
        losses[98:201]
    )


def test_steps_that_a_resume_writes_again_replace_the_old_ones(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text(lines([5.0, 4.0, 9.0]) + '{"step": 4, "lo')
    curves = Curves(path)
    assert curves.described(*ALL)["curves"]["loss"]["y"] == [5, 4, 9]
    path.write_text(lines([5.0, 4.0, 3.0, 2.0]) + '{"step": 4, "set": "valid/web", "loss": 7.0}\n')
    found = curves.described(*ALL)["curves"]
    assert found["loss"]["y"] == [5, 4, 3, 2] and found["valid/web: loss"]["y"] == [7]


def test_the_kernel_reads_what_json_reads_of_whole_and_of_damaged_lines(tmp_path):
    draw, path = random.Random(0), tmp_path / "metrics.jsonl"
    wanted, damaged = [], 0
    with open(path, "wb") as file:
        for step in range(1, 20_000):
            loss = draw.choice(
                [None, 0, -draw.random(), draw.random() * 10 ** draw.randint(-90, 90)]
            )
            text = bytearray(json.dumps({"step": step, "loss": loss}).encode())
            if step % 2:
                text[draw.randrange(text.index(b","), len(text))] = draw.choice(
                    b'\0\xff"{},:e-09n. '
                )
            file.write(text + b"\n")
            try:
                wanted.append(json.loads(text).get("loss"))
            except ValueError:
                damaged += 1
    curves = Curves(path)
    assert curves.described(*ALL)["damaged_lines"] == damaged > 5000
    wanted = [math.nan if loss is None else loss for loss in wanted]
    assert curves._columns["loss"].tolist() == pytest.approx(wanted, rel=1e-14, abs=0, nan_ok=True)
