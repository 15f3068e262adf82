import itertools
import math

import pytest
import torch

from tokenmill.core.errors import ConfigError
from tokenmill.decoding.beams import BeamSearch, beam_search
from tokenmill.decoding.sampling import Sampling

EOS, VOCABULARY = 0, 4
EXHAUSTIVE = {"beam_size": math.inf, "valid_eos_max_logit_delta": math.inf}


def log_probs_after(history):
    generator = torch.Generator().manual_seed(int("".join(map(str, history))))
    return (2 * torch.randn(VOCABULARY, generator=generator)).log_softmax(0)


def search(first_ids, limit, table=log_probs_after, attention=None, sources=None, **settings):
    histories = [[] for _ in first_ids]

    def step(last, parents):
        histories[:] = [[*histories[p], t] for p, t in zip(parents, last.tolist(), strict=True)]
        seen = None if attention is None else torch.tensor([attention] * len(last))
        return torch.stack([table(history) for history in histories]), seen

    options = BeamSearch(**settings)
    return beam_search(step, first_ids, [EOS], limit, options, source_lengths=sources)


def always(*probabilities):
    return lambda history: torch.tensor(probabilities).log()


@pytest.mark.parametrize("alpha", [0, 2.5])
def test_a_wide_beam_ranks_as_trying_every_text_does(alpha):
    def score(ids):
        total = sum(float(log_probs_after([1, *ids[:i]])[token]) for i, token in enumerate(ids))
        return total / ((len(ids) + 5) / 5) ** alpha

    texts = [[*body, EOS] for n in range(4) for body in itertools.product([1, 2, 3], repeat=n)]
    texts.sort(key=score, reverse=True)
    [found] = search([1], 4, num_hyps_per_beam=27, length_normalization=alpha, **EXHAUSTIVE)
    assert [each.ids for each in found] == texts[:27]
    assert [each.score for each in found] == pytest.approx([score(ids) for ids in texts[:27]])


def test_a_result_does_not_depend_on_its_batch():
    inputs = list(range(1, 12))
    together = search(inputs, 9, num_hyps_per_beam=2, beam_size=0.5)
    assert together == [search([i], 9, num_hyps_per_beam=2, beam_size=0.5)[0] for i in inputs]
    assert len({len(found[0].ids) for found in together}) > 2


@pytest.mark.parametrize(
    ("settings", "ids", "finished"),
    [
        ({}, [1, 1, 1], False),
        ({"force_eos_in_top_k": True}, [EOS], True),
        ({"force_eos_in_top_k": True, "valid_eos_max_logit_delta": 1.0}, [1, 1, 1], False),
        ({"force_eos_in_top_k": True, "local_eos_threshold": -2.0}, [1, 1, 1], False),
        ({"force_eos_in_last_step": True, "local_eos_threshold": -2.0}, [1, 1, EOS], True),
    ],
)
def test_when_an_end_counts(settings, ids, finished):
    [[best]] = search([1], 3, always(0.05, 0.6, 0.25, 0.1), num_hyps_per_beam=1, **settings)
    assert (best.ids, best.finished) == (ids, finished)


def test_the_margin_stops_the_search_unless_the_beam_must_be_full():
    table = always(0.97, 0.02, 0.006, 0.004)
    [early] = search([1], 9, table, num_hyps_per_beam=2)
    assert [(each.ids, each.finished) for each in early] == [([EOS], True), ([1], False)]
    [full] = search([1], 9, table, num_hyps_per_beam=2, ensure_full_beam=True)
    assert [each.ids for each in full] == [[EOS], [1, EOS]]


def test_a_step_function_that_gives_nan_is_refused():
    with pytest.raises(ConfigError, match="none of them NaN"):
        search([1], 3, always(0.5, 0.5, -1.0, 0.0))


def test_coverage_counts_each_real_source_position():
    def table(history):
        return torch.eye(VOCABULARY)[1 if len(history) == 1 else EOS].log()

    settings = {"coverage_penalty": 0.3, "target_seq_length_ratio": 2.0}
    [[best]] = search([1], 5, table, [0.8, 0.2, 0.0, 0.0], [3], **settings)
    assert best.score == pytest.approx(0.3 * 2 * math.log(0.5 * 0.2 * 0.001))
    with pytest.raises(ConfigError, match="coverage_penalty"):
        search([1], 5, **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0}, {2: 1}),
        ({"top_k": 0, "top_p": 0}, {2: 0.5, 0: 0.3, 3: 0.15, 1: 0.05}),
        ({"top_k": 2}, {2: 5 / 8, 0: 3 / 8}),
        ({"top_p": 0.4}, {2: 1}),
        ({"top_p": 0.81}, {2: 50 / 95, 0: 30 / 95, 3: 15 / 95}),
        ({"top_k": 3, "top_p": 0.81}, {2: 5 / 8, 0: 3 / 8}),
        ({"top_k": 2, "temperature": 0.5}, {2: 25 / 34, 0: 9 / 34}),
    ],
)
def test_sampling_keeps_the_likeliest_tokens(settings, expected):
    sampling = Sampling(**{"temperature": 1} | settings)
    tokens, probabilities = sampling.probabilities(torch.tensor([0.3, 0.05, 0.5, 0.15]).log())
    assert dict(zip(tokens.tolist(), probabilities.tolist(), strict=True)) == pytest.approx(
        expected
    )
