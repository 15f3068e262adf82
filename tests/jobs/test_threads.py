"""Results in order and in bounded memory, however many sources are read at once."""

import inspect
import random
import threading
import time
import weakref

import numpy as np
import pytest

from tokenmill.jobs import threads
from tokenmill.jobs.threads import ItemSource, in_order


def results(folder, function, sources, workers, weight=1):
    return in_order(function, sources, workers, lambda _: weight, folder)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("weight", "most"), [(1, 5), (30, 2)])
def test_reading_stays_a_few_items_ahead_of_a_slow_writer(tmp_path, shared, weight, most):
    read = []
    sources = [
        ItemSource((read.append(n) or n for n in range(at, at + 50)), shared) for at in (0, 50)
    ]
    for written, result in enumerate(results(tmp_path, abs, sources, 2, weight)):
        time.sleep(0.001)
        assert result == written
        assert len(read) - written <= most + shared  # The next source may have been begun.


def test_later_sources_are_read_while_the_first_is_slow_and_their_results_wait_on_disk(tmp_path):
    others_read, arrays, held = threading.Semaphore(0), [], []

    def first():
        assert all(others_read.acquire(timeout=60) for _ in range(2))
        held.append(sum(each() is not None for each in arrays))
        yield 0

    def later(start):
        yield from range(start, start + 200)
        others_read.release()

    def work(number):
        arrays.append(weakref.ref(array := np.full(1000, number)))
        return array

    sources = [ItemSource(each, True) for each in (first(), later(1), later(201))]
    found = list(results(tmp_path, work, sources, 6))
    assert np.array_equal(found, np.arange(401).repeat(1000).reshape(401, -1))
    assert held[0] < 40 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(40))
def test_any_timing_gives_the_results_in_order_up_to_the_first_error(tmp_path, seed):
    rng, caller = random.Random(seed), threading.current_thread()
    sizes = [rng.choice([0, 1, 3, 60]) for _ in range(12)]
    expected = [(source, at) for source, size in enumerate(sizes) for at in range(size)]
    failing = sorted(rng.sample(expected, 2 * (seed % 3 > 0)))

    def items(source, shared):
        for at in range(sizes[source]):
            assert shared or threading.current_thread() is caller
            time.sleep(rng.choice([0, 0, 0.001]))
            if (source, at) in failing and seed % 3 == 1:
                raise KeyError(source, at)
            yield source, at

    def work(item):
        time.sleep(rng.choice([0, 0, 0.001]))
        if item in failing:
            raise KeyError(*item)
        return item

    flags = [rng.random() < 0.8 for _ in sizes]
    sources = [ItemSource(items(n, shared), shared) for n, shared in enumerate(flags)]
    found, error = [], None
    try:
        found += results(tmp_path, work, sources, rng.choice([1, 2, 5, 17]), rng.choice([1, 1, 9]))
    except KeyError as raised:
        error = raised.args
    assert error == min(failing, default=None)
    assert found == expected[: expected.index(error) if error else None]
    assert "GEN_SUSPENDED" not in [inspect.getgeneratorstate(each.items) for each in sources]


def test_giving_up_does_not_wait_for_a_reader_that_is_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 0.01)
    stuck, freed = threading.Event(), threading.Event()

    def items():
        yield 1
        stuck.set()
        freed.wait(60)
        stuck.clear()

    found = results(tmp_path, abs, [ItemSource(items(), True)], 2)
    assert next(found) == 1 and stuck.wait(60)
    found.close()
    assert stuck.is_set()
    freed.set()
