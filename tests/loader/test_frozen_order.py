"""Version 1 of the sample order and of the loader's state, for every objective and plan.

A failure here means that users' saved runs would go on with other data. Never rewrite the file:
a new order needs a new version beside this one.
"""

import json
from itertools import islice

import pytest
from support import FROZEN, write_corpus

import tokenmill as tm
from tokenmill.core.keys import digest

BERT = {"cls_id": 1, "sep_id": 2, "mask_id": 3}
# The corpora, the objective, and the loader's options.
CASES = {
    "stream": ("a", tm.Causal(8), {}),
    "isolated": ("a", tm.Causal(8, isolate_documents=True), {}),
    "whole": ("a", tm.Causal(16, "whole"), {}),
    "whole, in several windows": ("many", tm.Causal(4, "whole"), {}),
    "unpacked": ("a", tm.Causal(16, "none"), {}),
    "buckets": ("a", tm.Causal(16, "none", max_tokens=24), {}),
    "streams": ("a", tm.CausalStreams(8), {}),
    "glm": ("a", tm.BlankInfilling(24), {}),
    "glm, mixed": ("a", tm.BlankInfilling.preset("10b-longer", 40), {}),
    "bert": ("a", tm.MaskedLM(16, **BERT), {}),
    "bert, pairs": ("sentences", tm.MaskedLM(16, sentence_pairs=True, **BERT), {}),
    "t5": ("a", tm.SpanCorruption(24, sentinel_ids=range(1, 5), bos_id=5), {}),
    "mixture": ("a b", tm.Causal(8), {"schedule": {9: [1, 2]}, "epochs": 50}),
    "megatron": ("a b", tm.Causal(8), {"order": "megatron", "num_samples": 2000}),
    "scatter": ("a b", tm.Causal(8), {"scatter": 2, "world_size": 2, "rank": 1}),
}
STEPS = 1, 4, 300  # The state is that after step 3.


def make_corpora(folder):
    def documents(count, factor):
        return [
            [6 + (n * factor + i * i) % 40 for i in range(1 + n * factor % 29)] + [0]
            for n in range(count)
        ]

    sizes = {"a": documents(60, 7), "b": documents(25, 11)}
    sizes["many"] = [[6 + n % 40] * (1 + n % 3) for n in range(140_000)]
    corpora = {name: write_corpus(folder / name, ids, 46, 0) for name, ids in sizes.items()}
    texts = [[" ".join(map(str, ids[i : i + 4])) for i in range(0, 12, 4)] for ids in sizes["b"]]
    source = folder / "sentences.jsonl"
    source.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    built = tm.preprocess(source, folder / "sentences", corpora["a"].tokenizer)
    return {**corpora, "sentences": built.corpora[0]}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("frozen"))


def loader_of(corpora, case):
    names, objective, options = CASES[case]
    data = {corpora[name]: 3 - 2 * n for n, name in enumerate(names.split())}
    return tm.Loader(data, objective, batch_size=4, seed=5, **options)


def described(loader, step):
    """Each row as `document:start-stop` for each piece, then a hash of the batch's arrays."""
    rows = [" ".join(f"{p.document}:{p.start}-{p.stop}" for p in row) for row in loader.trace(step)]
    return [*rows, digest(dict(loader.batch_at(step)))]


@pytest.mark.parametrize("case", CASES)
def test_the_order_is_fixed_and_a_frozen_state_goes_on_in_it(corpora, case):
    frozen = json.loads((FROZEN / "order-v1.json").read_text())[case]
    fresh, resumed = loader_of(corpora, case), loader_of(corpora, case)
    resumed.load_state_dict(frozen["state"])
    assert digest(dict(next(resumed))) == frozen["steps"]["4"][-1]
    for loader in fresh, resumed:
        assert {str(step): described(loader, step) for step in STEPS} == frozen["steps"]
    list(islice(fresh, 3))
    assert json.loads(json.dumps(fresh.state_dict())) == frozen["state"]
