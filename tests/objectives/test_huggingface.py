import numpy as np
import pytest
import torch
import transformers
from support import write_corpus

import tokenmill as tm

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 24, "initializer_range": 0.5}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    random = np.random.default_rng(0)
    documents = [[*random.integers(20, 50, n), 1] for n in random.integers(1, 30, 60)]
    return write_corpus(tmp_path_factory.mktemp("c") / "c", documents, vocab_size=50, eod=1)


def built(model, config):
    torch.manual_seed(0)
    return model(config).eval().requires_grad_(False)


def assert_same_loss(model, batch, logits):
    losses = torch.nn.functional.cross_entropy(logits.mT, batch.targets, reduction="none")
    ours = (losses * batch.loss_mask).sum() / batch.loss_mask.sum()
    arrays = {key: value.numpy() for key, value in batch.items()}
    for each in batch, arrays:
        assert model(**tm.to_huggingface(each)).loss.item() == pytest.approx(ours.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
@pytest.mark.parametrize(
    "objective",
    [
        tm.Causal(24),
        tm.Causal(24, "whole"),
        tm.Causal(24, "none"),
        tm.Causal(24, isolate_documents=True),
        tm.Causal(24, reset_position_ids=True),
        tm.Causal(24, reset_attention_mask=True),
        tm.CausalStreams(24),
    ],
)
def test_a_causal_models_loss_is_ours(corpus, family, objective):
    config = getattr(transformers, f"{family}Config")(**SIZES, bos_token_id=1, eos_token_id=1)
    model = built(transformers.AutoModelForCausalLM.from_config, config)
    batch = next(tm.Loader(corpus, objective, batch_size=6, backend="torch"))
    segments = batch.get("segment_ids", torch.ones_like(batch.input_ids))
    logits = torch.zeros(*segments.shape, 50)
    for row, own in enumerate(segments):
        for part in (own == segment for segment in own.unique()):  # Each document alone.
            ids, positions = batch.input_ids[None, row, part], batch.position_ids[None, row, part]
            output = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids))
            logits[row, part] = output.logits[0]
    assert_same_loss(model, batch, logits)


@pytest.mark.parametrize(
    ("family", "dense_mask", "isolates"),
    [("Llama", False, True), ("GPT2", False, True), ("Mpt", True, True), ("Bloom", True, False)],
)
def test_a_model_keeps_documents_apart_or_refuses(tmp_path, family, dense_mask, isolates):
    config = getattr(transformers, f"{family}Config")(**SIZES, bos_token_id=1, eos_token_id=1)
    model = built(transformers.AutoModelForCausalLM.from_config, config)
    corpus = write_corpus(tmp_path / "c", [[2, 3, 4], [5, 6], [7, 8, 9], [10]])
    batch = next(tm.Loader(corpus, tm.Causal(8, isolate_documents=True), batch_size=1))
    arguments = tm.to_huggingface(batch, dense_mask=dense_mask)
    if not isolates:
        with pytest.raises(ValueError):
            model(**arguments)
        return
    before = model(**arguments).logits
    arguments["input_ids"][0, 0] = 20
    moved = (model(**arguments).logits - before).abs().amax(2) > 1e-5
    assert moved.tolist() == [[True] * 3 + [False] * 5]


def test_positions_that_do_not_mark_the_segments_need_the_mask(corpus):
    batch = next(tm.Loader(corpus, tm.Causal(24, reset_attention_mask=True), batch_size=6))
    with pytest.raises(tm.TokenmillError, match="Leave dense_mask out"):
        tm.to_huggingface(batch, dense_mask=False)


def test_berts_loss_is_ours(corpus):
    model = built(transformers.BertForMaskedLM, transformers.BertConfig(**SIZES))
    objective = tm.MaskedLM(24, cls_id=2, mask_id=3)
    batch = next(tm.Loader(corpus, objective, batch_size=6, backend="torch"))
    assert_same_loss(model, batch, model(batch.input_ids, batch.attention_mask).logits)


def test_t5s_loss_is_ours(corpus):
    config = transformers.T5Config(vocab_size=50, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    model = built(transformers.T5ForConditionalGeneration, config)
    objective = tm.SpanCorruption(24, bos_id=0, sentinel_ids=range(3, 13))
    batch = next(tm.Loader(corpus, objective, batch_size=6, backend="torch"))
    output = model(batch.input_ids, batch.attention_mask, batch.decoder_input_ids)
    assert_same_loss(model, batch, output.logits)
