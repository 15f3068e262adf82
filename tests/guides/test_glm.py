import json
import random
import re

import pytest
import sentencepiece
from guide_runner import run_page
from support import run_cli, write_jsonl

import tokenmill as tm

MODES = {"token", "sentence", "generation"}
SENTENCES = ["北京是中国的首都。", "磨坊就在小河旁边。", "水车整天转个不停。", "谁把麦子送来了。"]


def write_inputs(folder):
    draw = random.Random(0)
    texts = ["".join(draw.choices(SENTENCES, k=draw.randint(6, 12))) for _ in range(1000)]
    write_jsonl(folder / "zh.jsonl", texts)
    with open(folder / "zh.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            vocab_size=64,
            hard_vocab_limit=False,
            max_sentencepiece_length=2,
            num_threads=1,
            minloglevel=2,
        )


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines if "lr" in line]


def test_a_mixed_glm_is_previewed_killed_resumed_and_fills_a_blank(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_inputs(tmp_path)
    built, preview, _, killed, resumed, filled = run_page("docs/migrating/glm.md", tmp_path)

    assert "1,000 documents" in built
    assert set(re.findall(r"(\w+) mode; from .*zh\.jsonl:\d+", preview)) == MODES
    assert "Ended with status 137." in killed
    step = int(re.search(r"Resuming after step (\d+)", resumed)[1])
    assert all(f"loss/{mode}" in resumed for mode in MODES)
    found = losses(tmp_path / "runs/zh")
    assert [number for number, _ in found] == list(range(1, 201))
    # So few steps teach the sentences, but not yet where a short blank starts and ends.
    filling = re.fullmatch(r"北京是中国的(.+)。\n", filled)[1]
    assert set(filling) <= set("".join(SENTENCES))
    monkeypatch.chdir(tmp_path)
    assert tm.generate("runs/zh", "北京是中国", temperature=0).startswith(SENTENCES[0])

    flags = ["--set-file", "zh.settings", "--set", f"train.steps={step + 5}"]
    flags += ["--set", "train.decay_steps=200", "--set", "train.warmup_steps=10"]
    assert run_cli("train", "lm.glm.TinyMixed", "--run-dir", "unbroken", *flags).returncode == 0
    assert dict(found[: step + 5]) == pytest.approx(dict(losses(tmp_path / "unbroken")), abs=1e-3)
