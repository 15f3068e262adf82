"""`BlankInfilling` through a loader, on real corpora."""

import json
import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support import hub_file, make_corpus, shared_file, tiny_tokenizer, write_corpus

import tokenmill as tm
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.keys import digest
from tokenmill.tokenizers.commands import glm_tokenizer, sentence_ends

GLM = tm.BlankInfilling
MIXED = GLM.preset("10b", 64, short_seq_prob=0.3, single_span_prob=0.1)
VARIANTS = {
    "base": GLM(64),
    "shortest": GLM(4, bert_prob=0.3, gap_sentence_prob=0.3, single_span_prob=0.3),
    "mixed": MIXED,
    "one document": replace(MIXED, sample_one_document=True, non_sentence_start=0.5),
    "noisy": replace(MIXED, context_mask_ratio=0.5, random_position=True, no_block_position=True),
    "every sentence": GLM(64, bert_prob=0, gap_sentence_prob=1, gap_sentence_ratio=1),
    "shortest spans": GLM(64, avg_block_length=1e-9, no_shuffle_block=True),
    "longest spans": GLM(64, avg_block_length=1e9),
}


def texts(count=120):
    rng = np.random.default_rng(0)
    words = ["the", " mill", " river", " turns", " wheel", " grain", " a", ".", "?", "\n"]
    return ["".join(rng.choice(words, rng.choice([0, 1, 3, 10, 30, 200]))) for _ in range(count)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("infilling"), texts())


def unmasked(batch, r, ids):
    """The sample of a row, and the range of each span in it."""
    sep, inputs, targets = batch.sep[r], batch.input_ids[r], batch.targets[r].tolist()
    positions, block_positions = batch.position_ids[r]
    edges = [*np.flatnonzero(inputs == ids["sop"]), sep + (block_positions > 0).sum()]
    blocks = {
        positions[a]: [t for t in targets[a:b] if t != ids["eop"]] for a, b in pairwise(edges)
    }
    sample, spans = [], []
    for position, token in zip(positions[:sep], targets, strict=False):
        if position in blocks:
            assert token in (ids["mask"], ids.get("smask"), ids.get("gmask"))
            spans.append((len(sample), len(sample) + len(blocks[position])))
        sample += blocks.get(position, [token])
    return sample, spans


def assert_sample_is_traced(sample, pieces, ids):
    assert sample[0] == ids["cls"]
    edges = [*(i for i, token in enumerate(sample) if token == ids["cls"]), len(sample)]
    for (a, b), piece in zip(pairwise(edges), pieces, strict=True):
        document = piece.corpus[piece.document].tolist()
        text = document[piece.start : piece.stop]
        assert text and ids["eos"] not in text
        ended = [*text, ids["eos"]] if piece.stop == len(document) - 1 else None
        assert sample[a + 1 : b] in ([ended, text] if b == len(sample) else [ended])


@pytest.mark.parametrize("name", VARIANTS)
def test_unmasking_a_row_gives_the_traced_text(corpus, name):
    objective = VARIANTS[name]
    tokenizer = objective.tokenizer(corpus)
    ids, ends = tokenizer.special_ids, sentence_ends(tokenizer)
    loader = tm.Loader(corpus, objective, batch_size=300)
    batch = next(loader)
    assert batch.input_ids.max() < tokenizer.vocab_size
    assert batch.position_ids.max() <= objective.seq_length
    assert not batch.loss_mask[batch.position_ids[:, 1] == 0].any()
    for r, pieces in enumerate(loader.trace(1)):
        sample, spans = unmasked(batch, r, ids)
        assert len(sample) <= objective.seq_length
        assert len(pieces) == 1 or not objective.sample_one_document
        assert_sample_is_traced(sample, pieces, ids)
        mode = objective.MODES[batch.mode[r]]
        assert spans or (mode == "token" and len(sample) < 7)
        if mode == "generation":
            assert len(spans) == 1
            continue
        assert not {ids["cls"], ids["eos"]} & {t for a, b in spans for t in sample[a:b]}
        if mode == "token":
            assert all(b < a for (_, b), (a, _) in pairwise([*spans, (len(sample), 0)]))
        elif ends[sample].any():
            for a, b in spans:
                assert ends[sample[a - 1]] or sample[a - 1] == ids["cls"]
                assert not ends[sample[a : b - 1]].any()
                assert ends[sample[b - 1]] or b == len(sample)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_fixed_shape_only_adds_zeros(corpus, name):
    loose, fixed = (
        tm.Loader(corpus, replace(VARIANTS[name], fixed_shape=flag), batch_size=100)
        for flag in (False, True)
    )
    shapes = set()
    for _ in range(4):
        narrow, wide = next(loose), next(fixed)
        shapes.add(wide.input_ids.shape)
        assert_equal_but_for_padding(narrow, wide)
    assert len(shapes) == 1


def assert_equal_but_for_padding(narrow, wide, rows=slice(None)):
    assert narrow.keys() == wide.keys()
    for key, part in narrow.items():
        whole, width = wide[key][rows], part.shape[-1]
        assert np.array_equal(whole[..., :width], part) and not whole[..., width:].any(), key


@pytest.mark.parametrize("objective", [MIXED, replace(MIXED, encoder_decoder=True)])
def test_ranks_stack_and_resume_and_the_last_batch_is_padded(corpus, objective):
    whole = tm.Loader(corpus, objective, batch_size=24, epochs=1)
    batches = list(whole)
    real = whole.samples_per_epoch % 24
    assert real and batches[-1].sep[:real].all()
    assert not any(array[real:].any() for array in batches[-1].values())
    for rank in range(8):
        options = {"batch_size": 24, "epochs": 1, "rank": rank, "world_size": 8}
        state = json.dumps(tm.Loader(corpus, objective, **options).state_dict())
        for batch in batches:
            loader = tm.Loader(corpus, objective, **options)
            loader.load_state_dict(json.loads(state))
            assert_equal_but_for_padding(next(loader), batch, slice(3 * rank, 3 * rank + 3))
            state = json.dumps(loader.state_dict())


def test_rows_do_not_depend_on_how_far_the_order_plans_ahead(corpus):
    order = MIXED.order(corpus, 3)
    calls = [(n, 2) for step in (2, 20, 7, -9) for n in range(500, 500 + 12 * step, step)]
    calls += [(0, 3), (50, 3), (100, 3), (101, 3), (150, 60), (150, 0), (10**10, 5)]
    for start, size in calls:
        samples = range(start, start + size)
        found, alone = order.pieces(samples), MIXED.order(corpus, 3).pieces(samples)
        assert len(found.keys) == size and all(map(np.array_equal, found, alone))
    assert not np.array_equal(MIXED.order(corpus, 4).pieces(samples).starts, found.starts)


def test_documents_are_drawn_by_length_and_an_epoch_spreads_over_them(tmp_path):
    lengths = np.array([5, 0, 10, 20, 40, 400, 4000])
    corpus = write_corpus(tmp_path / "c", [[7] * n for n in lengths], vocab_size=10)
    order = GLM(32).order(corpus, 0)
    epoch = order.samples_per_epoch
    starts, _, row_offsets, keys, _ = order.pieces(range(400 * epoch))
    assert len(set(keys.tolist())) == len(keys)
    documents = corpus.documents_at(starts)
    firsts, others = documents[row_offsets[:-1]], np.delete(documents, row_offsets[:-1])
    shares = lengths / lengths.sum()
    assert np.bincount(firsts) / len(firsts) == pytest.approx(shares, rel=0.25)
    assert np.bincount(others) / len(others) == pytest.approx(shares, abs=0.04)
    for own in firsts.reshape(-1, epoch):
        assert np.abs(np.bincount(own) - lengths / 31).max() < 2

    starts, stops, *_ = GLM(32, non_sentence_start=1).order(corpus, 0).pieces(range(epoch))
    covered = {token for a, b in zip(starts, stops, strict=True) for token in range(a, b)}
    assert len(covered) > 0.97 * corpus.num_tokens


def test_only_targets_with_loss_in_the_corpus_have_loss(tmp_path):
    prompt, answer, eod = 5, 6, 9
    documents = [[prompt] * 9 + [answer] * 6 + [eod]] * 40
    for end_loss in (0, 1):
        masks = [[0] * 9 + [1] * 6 + [end_loss]] * 40
        corpus = write_corpus(tmp_path / f"c{end_loss}", documents, 10, eod, masks)
        eop = MIXED.tokenizer(corpus).special_ids["eop"]
        batch = next(tm.Loader(corpus, MIXED, batch_size=200))
        in_b, targets = batch.position_ids[:, 1] > 0, batch.targets
        assert set(targets[batch.loss_mask > 0]) == {answer, eop} | ({eod} if end_loss else set())
        assert batch.loss_mask[in_b & (targets == answer)].all()
        rows, ends = np.nonzero((targets == eop) & (batch.position_ids[:, 1] == 2))
        assert np.array_equal(batch.loss_mask[rows, ends], targets[rows, ends - 1] == answer)


def test_chinese_marks_and_newlines_end_sentences_in_a_byte_level_vocabulary(tmp_path):
    hub_file("openai-community/gpt2", "tokenizer.json")
    corpus = make_corpus(tmp_path, ["水车转。mill\n" * 3] * 9, tokenizer="openai-community/gpt2")
    objective = GLM(64, bert_prob=0, gap_sentence_prob=1, sample_one_document=True)
    tokenizer, batch = (
        objective.tokenizer(corpus),
        next(tm.Loader(corpus, objective, batch_size=30)),
    )
    rows = (unmasked(batch, r, tokenizer.special_ids) for r in range(30))
    blanks = {tokenizer.decode(sample[a:b]) for sample, spans in rows for a, b in spans}
    assert blanks == {"水车转。", "mill\n"}


def test_the_seed_changes_the_blanks_of_an_equal_sample(tmp_path):
    corpus = write_corpus(tmp_path / "c", [list(range(1, 60))], vocab_size=60)
    objective = GLM(64, sample_one_document=True)
    ids = objective.tokenizer(corpus).special_ids
    batches = (next(tm.Loader(corpus, objective, batch_size=1, seed=seed)) for seed in (0, 0, 1))
    first, again, other = (unmasked(batch, 0, ids) for batch in batches)
    assert first == again and first[0] == other[0] and first[1] != other[1]


def test_masked_lm_masks_the_same_spans_in_place(corpus):
    ids = GLM(64).tokenizer(corpus).special_ids
    blocks = next(tm.Loader(corpus, GLM(64), batch_size=50))
    batch = next(tm.Loader(corpus, GLM(64, masked_lm=True, fixed_shape=True), batch_size=50))
    assert batch.input_ids.shape == (50, 64)
    for r in range(50):
        sample, spans = unmasked(blocks, r, ids)
        masked = [i for a, b in spans for i in range(a, b)]
        assert batch.targets[r, : batch.sep[r]].tolist() == sample
        assert np.flatnonzero(batch.input_ids[r] == ids["mask"]).tolist() == masked
        assert np.flatnonzero(batch.loss_mask[r]).tolist() == masked


@pytest.mark.parametrize("fixed_shape", [False, True])
def test_a_decoder_reads_the_spans_in_text_order(corpus, fixed_shape):
    objective = GLM(64, bert_prob=0.4, gap_sentence_prob=0.3, gpt_infill_prob=0)
    objective = replace(objective, sample_one_document=True, fixed_shape=fixed_shape)
    ids = objective.tokenizer(corpus).special_ids
    blocks = next(tm.Loader(corpus, objective, batch_size=50))
    batch = next(tm.Loader(corpus, replace(objective, encoder_decoder=True), batch_size=50))
    for r, sep in enumerate(blocks.sep):
        sample, spans = unmasked(blocks, r, ids)
        wanted = [t for a, b in spans for t in (ids["sop"], *sample[a:b])] + [ids["eop"]]
        has_loss = batch.loss_mask[r] > 0
        assert batch.decoder_input_ids[r, has_loss].tolist() == wanted[:-1]
        assert batch.targets[r, has_loss].tolist() == wanted[1:]
        source = batch.input_ids[r, batch.attention_mask[r] > 0]
        assert source.tolist() == blocks.input_ids[r, :sep].tolist()


def test_framing_in_the_corpus_changes_no_sample(tmp_path):
    bert = tm.load_tokenizer(hub_file("google-bert/bert-base-uncased", "vocab.txt"))
    objective = GLM.preset("10b", 64, sample_one_document=True, sentinel_token=True)
    framings = [(False, False), (True, False), (False, True), (True, True)]
    for number, (template, ends) in enumerate(framings):
        options = {"apply_template": template, "append_eod": ends, "prepend_bos": ends}
        corpus = make_corpus(tmp_path, ["a mill turns."], f"c{number}", bert, **options)
        batch = next(tm.Loader(corpus, GLM(64, masked_lm=True), batch_size=1))
        assert batch.targets[0, :12].tolist() == [101, *bert.encode("a mill turns."), 0] * 2
    tokenizer = objective.tokenizer(corpus)
    assert tokenizer.vocab_size == 30527 + 2 * 63
    assert tokenizer.decode([30522, 30524, 30527, 30530]) == (
        "<|startofpiece|> [gMASK] [MASK1] <|startofpiece2|>"
    )
    assert tokenizer.encode("[gMASK][MASK2]") == [30524, 30529]
    tokenizer.save(tmp_path / "saved")
    assert tm.load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_sentinels_pair_each_block_with_its_blank(corpus):
    objective = GLM(64, sentinel_token=True)
    tokenizer = objective.tokenizer(corpus)
    plain = next(tm.Loader(corpus, GLM(64), batch_size=20))
    batch = next(tm.Loader(corpus, objective, batch_size=20))
    for r in range(20):
        for j, at in enumerate(np.flatnonzero(batch.position_ids[r, 1] == 1)):
            pair = batch.input_ids[r, [plain.position_ids[r, 0, at], at]]
            assert tokenizer.decode(pair) == f"[MASK{j or ''}]<|startofpiece{j or ''}|>"
    assert (batch.position_ids[:, 0][batch.position_ids[:, 1] > 0] == 64).all()


def test_commands_are_numbered_as_in_glm(tmp_path):
    size = tiny_tokenizer().vocab_size
    corpus = make_corpus(tmp_path, ["a mill."])
    assert GLM().tokenizer(corpus).vocab_size == size + 6
    assert GLM(block_mask_prob=0.1).tokenizer(corpus).special_ids["dblock"] == size + 6
    ids = MIXED.tokenizer(corpus).special_ids
    roles = ["sop", "eop", "cls", "mask", "sep", "unk", "gmask", "smask", "dblock"]
    assert [ids[role] - size for role in roles] == list(range(9))

    own = glm_tokenizer(tiny_tokenizer(), task_mask=False, sentinels=16)
    corpus = make_corpus(tmp_path, ["a mill."], "own", own)
    assert GLM(16, sentinel_token=True).tokenizer(corpus).vocab_size == own.vocab_size
    with pytest.raises(ConfigError, match="Leave out task_mask"):
        tm.Loader(corpus, MIXED, batch_size=1)


def test_the_chinese_model_gets_its_own_numbering(tmp_path):
    chinese = tm.load_tokenizer(shared_file("golden/glm/cog-pretrain.model"))
    corpus = make_corpus(tmp_path, ["你好。世界很大。"], "zh", chinese, append_eod=False)
    objective = GLM.preset("large-chinese", 64, bert_prob=0, gap_sentence_prob=1)
    tokenizer = objective.tokenizer(corpus)
    assert (tokenizer.vocab_size, tokenizer.special_ids["gmask"]) == (50011, 50009)
    batch = next(tm.Loader(corpus, objective, batch_size=1))
    assert "。<|endofpiece|>" in tokenizer.decode(batch.targets[0])


def test_settings_list_what_differs_and_rebuild_the_objective():
    assert GLM().settings() == {"objective": "BlankInfilling", "seq_length": 512}
    for name in GLM.PRESETS:
        objective = GLM.preset(name.upper(), np.int64(128), fixed_shape=np.True_)
        settings = json.loads(json.dumps(objective.settings()))
        del settings["objective"]
        assert GLM(**settings) == objective == pickle.loads(pickle.dumps(objective))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_length": 3}, "seq_length is 3"),
        ({"bert_prob": float("nan")}, "from 0 to 1"),
        ({"avg_block_length": 0}, "above 0"),
        ({"task_mask": "no"}, "True or False"),
        ({"gap_sentence_prob": 0.3}, "Set bert_prob to 0.7"),
        ({"seq_length": 33, "short_seq_prob": 0.1}, "34 or more"),
        ({"max_position_embeddings": 128}, "more than max_position_embeddings"),
        ({"masked_lm": True, "bert_prob": 0.5}, "only token mode"),
        ({"masked_lm": True, "sentinel_token": True}, "sentinel_token has no effect"),
        ({"name": "10b-long"}, "Did you mean 10b-longer"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        GLM.preset(**{"name": "base"} | options)


def test_corpora_that_cannot_serve_are_refused(tmp_path):
    with pytest.raises(DataError, match="does not record its tokenizer"):
        tm.Loader(write_corpus(tmp_path / "bare", [[1, 2, 3]]), GLM(), batch_size=1)
    with pytest.raises(DataError, match="holds the id 99"):
        next(tm.Loader(write_corpus(tmp_path / "wide", [[1, 99, 3]], 10), GLM(), batch_size=1))


def test_the_rows_of_a_seed_never_change(tmp_path):
    documents = [[1 + (n * i) % 8 for i in range(7 * n)] for n in range(1, 30)]
    batch = next(tm.Loader(write_corpus(tmp_path / "c", documents, 10), MIXED, batch_size=16))
    assert digest(dict(batch)) == "4d35061a3952dab5e05070597c1d56d2"
