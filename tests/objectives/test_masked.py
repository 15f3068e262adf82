import struct
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hub_file, make_corpus, write_corpus

import tokenmill as tm
from tokenmill.objectives.masking import Rule, choose_spans
from tokenmill.objectives.words import JOINS, OPEN, SPECIAL, token_kinds
from tokenmill.order.draws import below, uniform
from tokenmill.order.sentences import cut_samples
from tokenmill.readers.tfrecord import masked_crc

quick = settings(deadline=None, derandomize=True, max_examples=60)
IDS = {"cls_id": 0, "sep_id": 1, "mask_id": 2, "pad_id": 3, "vocab_size": 60000}
T5_IDS = {"sentinel_ids": range(3, 13), "bos_id": 0, "eos_id": 1, "pad_id": 2}
BERT = "google-bert/bert-base-uncased"


def epoch(corpus, objective):
    batches = list(tm.Loader(corpus, objective, batch_size=8, epochs=1))
    joined = {key: np.concatenate([b[key] for b in batches]) for key in batches[0]}
    real = joined["attention_mask"].any(axis=1)
    assert not joined["loss_mask"][~real].any()
    return tm.NestedMap({key: value[real] for key, value in joined.items()})


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Ids count up from 100. Those that 7 divides have no loss."""
    edges = np.cumsum(np.random.default_rng(0).integers(1, 500, 200))
    documents = np.split(np.arange(100, 100 + edges[-1]), edges[:-1])
    masks = [ids % 7 > 0 for ids in documents]
    return write_corpus(tmp_path_factory.mktemp("c") / "c", documents, masks=masks)


@quick
@given(st.lists(st.integers(0, 3), max_size=60), st.integers(0, 2**63), st.integers(1, 9))
def test_spans_equal_the_plain_version(tokens, key, max_spans):
    kinds = np.array([SPECIAL, OPEN, OPEN | JOINS, 0], np.uint8)
    rule, words = Rule(kinds, np.array([0.5, 0.8, 1]), 0.3, 12, max_spans), []
    for place, token in enumerate(tokens):
        if token == 2 and place and tokens[place - 1] in (1, 2):
            words[-1].append(place)
        elif token:
            words.append([place])
    budget = min(12, max(1, round(0.3 * np.count_nonzero(tokens))))
    state, order, spans = np.array([key], np.uint64), list(range(len(words))), []
    for turn in range(len(words)):
        taken = {place for span in spans for place in span}
        if len(taken) == budget or len(spans) == max_spans:
            break
        other = turn + below(state, len(words) - turn)
        order[turn], order[other] = order[other], order[turn]
        size = 1 + int((uniform(state) >= rule.span_cdf).sum())
        options = accumulate(words[order[turn] :][:size])
        fitting = [s for s in options if s[-1] - s[0] < len(s) <= budget - len(taken)]
        if fitting and not taken & set(fitting[-1]):
            spans.append(fitting[-1])
    want = np.zeros(len(tokens))
    for span in spans or [words[first][:12] for first in order[:1]]:
        want[span], want[span[0]] = 2, 1
    allowed, state = np.ones(len(tokens), np.uint8), np.array([key], np.uint64)
    assert (choose_spans(np.array(tokens, np.int64), allowed, rule, state) == want).all()


@quick
@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(2, 20), st.booleans())
def test_samples_tile_a_document_and_cut_only_long_sentences(lengths, room, pairs):
    ends, state = np.cumsum(lengths), np.array([room], np.uint64)
    arrays = map(np.array, ([0], lengths, [len(lengths)]))
    starts, middles, stops, _ = cut_samples(*arrays, room, 0.3, pairs, state).reshape(-1, 4).T
    assert [*starts, ends[-1]] == [0, *stops]
    assert ((starts < middles) & (middles <= stops) & (stops - starts <= room)).all()
    assert ((middles < stops) == (pairs & (stops - starts > 1))).all()
    assert all(lengths[np.searchsorted(ends, stop)] > room for stop in set(stops) - set(ends))


def test_unmasking_bert_rows_gives_each_token_once(counting):
    rows = epoch(counting, tm.MaskedLM(128, **IDS))
    chosen = rows.loss_mask > 0
    text = np.where(chosen, rows.targets, rows.input_ids)
    assert sorted(text[text > 3]) == list(range(100, 100 + counting.num_tokens))
    for row, size in zip(text, rows.attention_mask.sum(axis=1), strict=True):
        assert row.tolist() == [0, *range(row[1], row[1] + size - 2), 1, *[3] * (128 - size)]
    inputs, targets = rows.input_ids[chosen], rows.targets[chosen]
    assert ((targets % 7 > 0) & (targets > 3)).all()
    assert len(targets) / counting.num_tokens == pytest.approx(0.15 * 6 / 7, abs=0.005)
    assert (inputs == 2).mean() == pytest.approx(0.8, abs=0.02)
    assert (inputs == targets).mean() == pytest.approx(0.1, abs=0.02)


def test_unmasking_t5_rows_gives_each_token_once(counting):
    rows, seen = epoch(counting, tm.SpanCorruption(64, **T5_IDS)), []
    for number, inputs in enumerate(rows.input_ids):
        *answer, eos = rows.targets[number][rows.loss_mask[number] > 0].tolist()
        assert (eos, rows.decoder_input_ids[number, : len(answer) + 1].tolist()) == (
            1,
            [0, *answer],
        )
        spans = {}
        for token in answer:
            if token < 13:
                span = spans[token] = []
            else:
                assert token % 7
                span.append(token)
        assert list(spans) == list(range(3, 3 + len(spans)))
        text = [t for i in inputs[rows.attention_mask[number] > 0] for t in spans.get(i, [i])]
        assert (np.diff(text) == 1).all()
        seen += text
    assert sorted(seen) == list(range(100, 100 + counting.num_tokens))


def test_too_few_sentinels_are_refused_at_set_up(counting):
    with pytest.raises(tm.TokenmillError, match=r"need 20 sentinels.* has 10"):
        tm.Loader(counting, tm.SpanCorruption(136, **T5_IDS), batch_size=1)
    rows = epoch(counting, tm.SpanCorruption(1024, max_spans=10, **T5_IDS))
    assert rows.input_ids[rows.input_ids < 100].max() == 12


def test_pairs_need_documents_of_two_sentences(counting):
    with pytest.raises(tm.TokenmillError, match=r"0 usable documents of 200.*--split-sentences"):
        tm.Loader(counting, tm.MaskedLM(64, sentence_pairs=True, **IDS), batch_size=1)


def test_pairs_are_swapped_half_the_time_and_framed_once(tmp_path):
    tokenizer = tm.load_tokenizer(BERT)
    document = {"text": [f"[CLS] {word} {word} [SEP]" for word in "abcdefgh"]}
    corpus = make_corpus(tmp_path, [document] * 200 + ["alone"], tokenizer=tokenizer)
    rows = epoch(corpus, tm.MaskedLM(64, sentence_pairs=True, short_seq_prob=0))
    assert len(rows.targets) == 200
    assert rows.is_random.mean() == pytest.approx(0.5, abs=0.1)
    for row, types, swapped in zip(rows.targets, rows.token_type_ids, rows.is_random, strict=True):
        cls, *rest = row[:19].tolist()
        a, b = rest[: rest.index(102)], rest[rest.index(102) + 1 : -1]
        assert (cls, rest[-1], len(a) % 2, row[19]) == (101, 102, 0, 0)
        assert tokenizer.decode(b + a if swapped else a + b) == " ".join(sorted("abcdefgh" * 2))
        assert types[:19].tolist() == [0] * (len(a) + 2) + [1] * (len(b) + 1)


@pytest.mark.parametrize("name", [BERT, "openai-community/gpt2", "google-t5/t5-small", "spiece"])
def test_words_are_found_in_each_kind_of_vocabulary(tmp_path, name):
    path = hub_file("google-t5/t5-small", "spiece.model") if name == "spiece" else name
    tokenizer = tm.load_tokenizer(path)
    text = "the unfathomably hyperventilating, zyxwv cat"
    corpus = make_corpus(tmp_path, [text], tokenizer=tokenizer, append_eod=False)
    kinds = token_kinds(corpus, 0, [], True)[corpus[0]]
    begins = np.flatnonzero(((kinds[1:] & JOINS) == 0) | ((kinds[:-1] & OPEN) == 0)) + 1
    words = [tokenizer.decode(word).strip() for word in np.split(corpus[0], begins)]
    assert words == text.replace(",", " ,").split()
    assert len(corpus[0]) > len(words)


def sized(number, content):
    size = len(content)
    length = [size] if size < 128 else [size & 127 | 128, size >> 7]
    return bytes([number << 3 | 2, *length]) + content


def record(**features):
    entries = b""
    for name, numbers in features.items():
        floats = name.endswith("weights")
        packed = struct.pack(f"<{len(numbers)}f", *numbers) if floats else bytes(numbers)
        entries += sized(1, sized(1, name.encode()) + sized(2, sized(3 - floats, sized(1, packed))))
    content = sized(1, entries)
    parts = struct.pack("<Q", len(content)), content
    return b"".join(part + struct.pack("<I", masked_crc(part)) for part in parts)


def test_ready_masked_records(tmp_path, monkeypatch):
    fixed = {
        "input_mask": [1, 1, 1, 0],
        "segment_ids": [0, 0, 1, 0],
        "masked_lm_positions": [1, 0],
        "masked_lm_ids": [9, 0],
        "masked_lm_weights": [1, 0],
        "next_sentence_labels": [1],
    }
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, numbers in zip(paths, (range(10, 15), range(15, 20)), strict=True):
        path.write_bytes(b"".join(record(input_ids=[n, 2, 5, 0], **fixed) for n in numbers))
    batches = list(tm.bert_records(paths, batch_size=4, epochs=1))
    firsts = [n for b in batches for n in b.input_ids[:, 0].tolist()]
    assert sorted(firsts[:10]) == list(range(10, 20)) != firsts[:10]
    assert batches[2].loss_mask.tolist() == [[0, 1, 0, 0]] * 2 + [[0] * 4] * 2
    assert batches[0].targets[0].tolist() == [firsts[0], 9, 5, 0]
    assert batches[0].token_type_ids[0].tolist() == fixed["segment_ids"]
    share = next(tm.bert_records(paths, batch_size=4, first_step=2, rank=1, world_size=2))
    assert share.input_ids[:, 0].tolist() == firsts[6:8]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert next(tm.bert_records(paths, batch_size=4)).input_ids[:, 0].tolist() == firsts[2:4]
    paths[0].write_bytes(record(input_ids=[1]))
    with pytest.raises(tm.TokenmillError, match="record 1: it has no input_mask"):
        tm.bert_records(paths, batch_size=4)
    paths[0].write_bytes(paths[1].read_bytes()[:-1])
    with pytest.raises(tm.TokenmillError, match=r"record 5.*cut short"):
        tm.bert_records(paths, batch_size=4)
