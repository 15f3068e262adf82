"""Documents that are packed into one row stay apart in every model, or the run is refused."""

import pytest
import torch
import transformers
from support import write_corpus

import tokenmill as tm

SIZES = {"model.vocab_size": 20, "model.max_positions": 8, "data.seq_length": 8}
FAMILIES = ["gpt", "glm", "llama", "xl", "lstm"]


def logits_function(family):
    torch.manual_seed(0)
    if family in FAMILIES:
        model = tm.get_experiment(f"lm.{family}.Tiny", SIZES).model.build().eval()
        return lambda batch: model(
            batch.input_ids, position_ids=batch.position_ids, segment_ids=batch.get("segment_ids")
        )
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, bos_token_id=1, eos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return lambda batch: model(**tm.to_huggingface(batch)).logits


@pytest.mark.parametrize("family", [*FAMILIES, "GPT2", "Llama"])
def test_a_change_in_one_packed_document_reaches_no_other(family, tmp_path):
    corpus = write_corpus(tmp_path / "c", [[2, 3, 4], [5, 6], [7, 8, 9, 10]], vocab_size=20)
    logits = logits_function(family)

    def moved(**options):
        batch = next(tm.Loader(corpus, tm.Causal(8, **options), batch_size=1, backend="torch"))
        before = logits(batch)
        batch.input_ids[0, 0] = 19
        return (logits(batch) != before).any(2)[0].tolist(), batch

    changed, batch = moved(isolate_documents=True)
    first = (batch.segment_ids[0] == batch.segment_ids[0, 0]).tolist()
    assert changed == first and 2 <= sum(first) <= 4
    assert all(moved()[0])


@pytest.mark.parametrize("family", ["xl", "lstm", "glm"])
@pytest.mark.parametrize("key", [{"data.isolate_documents": True}, {"data.packing": "whole"}])
def test_an_experiment_whose_objective_cannot_isolate_refuses(family, key):
    with pytest.raises(tm.TokenmillError, match="Leave them out"):
        tm.get_experiment(f"lm.{family}.Tiny", key)
