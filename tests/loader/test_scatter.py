import json

import numpy as np
import pytest
from support import FROZEN, write_corpus

import tokenmill as tm


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scatter")
    whole = write_corpus(folder / "whole", np.split(np.arange(400), range(10, 400, 10)), 400)
    return tm.convert(whole.path, folder / "sharded", shard_tokens=100)


def scattered(data, rank=0, world_size=4, scatter=2, **options):
    options.update(rank=rank, world_size=world_size, scatter=scatter)
    return tm.Loader(data, tm.Causal(4), batch_size=2 * world_size, **options)


def targets(batches):
    return [token for batch in batches for token in batch.targets[batch.loss_mask > 0].tolist()]


def test_a_rank_reads_only_its_shards_and_an_epoch_repeats_nothing(corpus):
    seen = [targets(scattered(corpus, rank, epochs=1)) for rank in range(4)]
    assert [{token // 100 for token in own} for own in seen] == [{0, 1}, {2, 3}] * 2
    assert sorted(np.concatenate(seen)) == [*range(1, 197), *range(201, 397)]


def test_ranks_end_together_when_parts_differ_in_size(tmp_path):
    uneven = write_corpus(tmp_path / "c", [range(9), range(9, 90)])
    runs = [list(scattered(uneven, rank, 2, epochs=1)) for rank in range(2)]
    assert [len(run) for run in runs] == [10, 10]
    assert [len(targets(run)) for run in runs] == [8, 80]


def test_any_ranks_state_resumes_the_others_and_no_other_world(corpus):
    first = scattered(corpus)
    for _ in range(3):
        next(first)
    assert first.report()[0]["samples"] == 24
    state = json.loads(json.dumps(first.state_dict()))
    frozen = json.loads((FROZEN / "loader-scatter-v1.json").read_text())
    for rank, saved in enumerate([state, state, frozen, frozen]):
        resumed = scattered(corpus, rank)
        resumed.load_state_dict(saved)
        batch = next(resumed)
        assert targets([batch]) == targets([scattered(corpus, rank).batch_at(4)])
        assert [row[0].line for row in resumed.trace(4)] == (
            batch.input_ids[:, 0] // 10 + 1
        ).tolist()
    with pytest.raises(tm.TokenmillError, match="world_size was 4 and is now 2"):
        scattered(corpus, world_size=2).load_state_dict(state, allow_change=True)
    with pytest.raises(tm.TokenmillError, match="divisor of 4"):
        scattered(corpus, scatter=3)
