import json

import numpy as np
import pytest
from support import GOLDEN, write_corpus

import tokenmill as tm
from tokenmill.core.arrays import offsets_of
from tokenmill.objectives.base import Text

SAMPLES = json.loads((GOLDEN / "megatron" / "gpt_samples.json").read_text())
GLM_ROWS = json.loads((GOLDEN / "glm" / "gpt2_rows.json").read_text())


@pytest.mark.parametrize(
    "case", [c for c in SAMPLES["cases"] if c.get("options")], ids=lambda c: c["name"]
)
def test_options_give_megatrons_masks_and_positions(case):
    want, length = case["splits"]["train"], case["seq_length"]
    corpus = tm.Corpus(GOLDEN / "megatron" / case["corpus"])
    ends = np.cumsum([len(corpus[d]) for d in want["document_index"]])
    rows = []
    for start in np.array(want["shuffle_index"]) * length:
        inside = ends[(ends > start) & (ends <= start + length)]
        rows.append(np.diff([start, *inside, start + length + 1]))
    lengths, offsets = np.concatenate(rows), offsets_of(np.array([len(row) for row in rows]))
    keys = np.zeros(len(rows), np.uint64)
    text = Text(np.ravel(want["samples"]), None, lengths, offsets, keys, lengths * 0)
    objective = tm.Causal(
        length, create_attention_mask=True, eod_id=SAMPLES["eod"], **case["options"]
    )
    batch = objective.builder(corpus)(text, len(rows))
    assert batch.targets.tolist() == [row[1:] for row in want["samples"]]
    for key in {"loss_mask", "position_ids", "cu_seqlens", "max_seqlen"} & set(want):
        assert batch[key].tolist() == want[key]
    if "attend_from" in want:
        places = np.arange(length)
        seen = (places >= np.array(want["attend_from"])[..., None]) & (places <= places[:, None])
        assert (batch.attention_mask == ~seen[:, None]).all()


@pytest.mark.parametrize("case", GLM_ROWS)
def test_options_give_glms_gpt2_rows(tmp_path, case):
    corpus = write_corpus(tmp_path / "c", [case["sample"]], masks=[case["sample_loss_mask"]])
    objective = tm.Causal(
        len(case["tokens"]),
        eod_id=case["eos"],
        eod_mask_loss=True,
        create_attention_mask=True,
        reset_position_ids=case["reset_position_ids"],
        reset_attention_mask=case["reset_attention_mask"],
    )
    batch = next(tm.Loader(corpus, objective, batch_size=1))
    keys = {"input_ids": "tokens", "position_ids": "positions"}
    for key in "input_ids", "targets", "loss_mask", "position_ids":
        assert batch[key][0].tolist() == case[keys.get(key, key)]
    seen = ["".join("10"[hidden] for hidden in row) for row in batch.attention_mask[0, 0].tolist()]
    assert seen == case["attention_mask"]


def test_a_pad_id_in_the_text_is_masked_unless_it_is_another_special_token(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[4, 9, 5, 2, 6]], vocab_size=10, eod=2)
    batch = next(tm.Loader(corpus, tm.Causal(4, mask_pad_tokens=True, pad_id=9), batch_size=1))
    assert batch.input_ids.tolist() == [[4, 0, 5, 2]]
    assert batch.targets.tolist() == [[0, 5, 2, 6]]
    assert batch.loss_mask.tolist() == [[0, 1, 1, 1]]
    batch = next(tm.Loader(corpus, tm.Causal(4, mask_pad_tokens=True, pad_id=2), batch_size=1))
    assert batch.loss_mask.all()


def test_resets_need_an_eod_id(tmp_path):
    corpus = write_corpus(tmp_path / "c", [[4, 9, 5, 2, 6]])
    with pytest.raises(tm.TokenmillError, match="Give eod_id"):
        tm.Loader(corpus, tm.Causal(4, eod_mask_loss=True), batch_size=1)
