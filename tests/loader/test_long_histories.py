"""States with very many changes or sources."""

import pickle
import sys

import pytest
from support import lines_run

import tokenmill as tm


def after_changes(corpus, objective, count):
    """The state after one step under each of `count` seeds, written out as the loader would."""
    state = None
    for seed in range(2):
        loader = tm.Loader(corpus, objective, batch_size=1, seed=seed)
        if state:
            loader.load_state_dict(state, allow_change=True)
        next(loader)
        state = loader.state_dict()
    (source,), phase, stretch = state["sources"], state["phases"][0], state["stretches"][0]
    return state | {
        "step": count,
        "sources": [source | {"samples": count, "marks": []}],
        "phases": [
            phase | {"first_sample": n, "settings": phase["settings"] | {"seed": n}}
            for n in range(count)
        ],
        "stretches": [stretch | {"first_step": n + 1, "first_sample": n} for n in range(count)],
    }


@pytest.mark.parametrize("packing", ["stream", "whole"])
def test_a_run_goes_on_after_hundreds_of_changes(counting, packing):
    count = 350
    corpus, objective = counting(7 * (count + 50)), tm.Causal(7, packing=packing)
    loader = tm.Loader(corpus, objective, batch_size=1, seed=count, epochs=1)
    loader.load_state_dict(after_changes(corpus, objective, count), allow_change=True)
    assert 0.8 < loader.report()[0]["passes"] < 1
    batches = [loader.batch_at(step) for step in range(1, count + 1)]
    batches += pickle.loads(pickle.dumps(loader))
    starts = [int(batch.input_ids[0, 0]) for batch in batches]
    assert len(set(starts)) == len(starts) == loader.samples_per_epoch


def test_resuming_many_sources_with_epochs_takes_linearly_many_calls(counting):
    corpus = counting(41)

    def calls(count):
        data = {str(n): (corpus, 100 + n) for n in range(count)}
        loader, resumed = (tm.Loader(data, tm.Causal(8), batch_size=8, epochs=1) for _ in "ab")
        for _ in range(loader.samples_per_epoch // 8 - 1):
            next(loader)
        state, events = loader.state_dict(), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            resumed.load_state_dict(state)
        finally:
            sys.setprofile(None)
        assert [b.input_ids.tolist() for b in resumed] == [b.input_ids.tolist() for b in loader]
        return len(events)

    assert calls(160) < 8 * calls(40)


def test_opening_and_resuming_many_sources_in_another_order_takes_linearly_many_lines(counting):
    path = counting(41).path

    def lines(count):
        data = [(str(n), (path, 1 + n)) for n in range(count)]

        def resume():
            saved = tm.Loader(dict(data), tm.Causal(8), batch_size=8)
            next(saved)
            resumed = tm.Loader(dict(reversed(data)), tm.Causal(8), batch_size=8)
            resumed.load_state_dict(saved.state_dict())
            assert resumed.report() == saved.report()[::-1]

        return lines_run(resume)

    lines(2)  # Kernels are loaded.
    few, more, most = map(lines, (100, 350, 600))
    assert most - more < 1.03 * (more - few)
