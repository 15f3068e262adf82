import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from functools import partial
from itertools import islice

import numpy as np
import pytest

import tokenmill as tm
from tokenmill.core.errors import ConfigError

pytestmark = pytest.mark.timeout(60)
forked = partial(tm.DataLoader, multiprocessing_context="fork", num_workers=2)


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not [p for p in multiprocessing.active_children() if "tokenmill-worker" in p.name]


def stuck_until(trouble):
    """Row 0 never comes, and row 1 makes `trouble`."""
    return lambda rows: trouble() if rows == [1] else threading.Event().wait()


@pytest.mark.parametrize(("method", "count"), [("fork", 1), ("fork", 3), ("spawn", 2)])
def test_any_workers_give_the_same_batches_and_indices(method, count):
    table = tm.DataSet({"x": [[n] * (n % 4) for n in range(23)]})

    def run(**options):
        loader = tm.DataLoader(table, 3, True, backend="raw", **options)
        return [(batch, loader.get_batch_indices(), loader.state_dict()) for batch in loader]

    assert run(num_workers=count, multiprocessing_context=method) == run()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_two_ranks_see_each_sample_once_in_one_order_on_any_workers(method):
    def run(count):
        options = {"num_workers": count, "multiprocessing_context": method, "collate_fn": list}
        ranks = (tm.DataLoader(range(96), 4, True, rank=n, world_size=2, **options) for n in (0, 1))
        return [row for loader in ranks for batch in loader for row in batch]

    assert run(0) == run(1) == run(3)
    assert sorted(run(0)) == list(range(96))


def test_prefetched_batches_do_not_count_as_consumed():
    first, second = (forked(range(40), 4, collate_fn=list) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert next(iter(second)) == [4, 5, 6, 7]


def test_large_requests_and_answers_do_not_block_each_other():
    assert sum(map(len, forked(range(400_000), 100_000, collate_fn=list, num_workers=1))) == 400_000


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def fail():
    raise Unpicklable("bad ", "row")


@pytest.mark.parametrize(
    ("trouble", "kind", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (fail, tm.TokenmillError, "Unpicklable: bad row"),
        (lambda: os._exit(3), tm.TokenmillError, "Worker 1 .* code 3"),
        (lambda: sys.exit(4), tm.TokenmillError, "Worker 1 .* code 4"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), tm.TokenmillError, "signal 9"),
    ],
)
def test_a_failing_worker_ends_the_pass_though_another_is_stuck(trouble, kind, message):
    with pytest.raises(kind, match=message):
        list(forked(range(4), 1, collate_fn=stuck_until(trouble), persistent_workers=True))


def test_an_error_carries_the_workers_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        list(forked(range(4), worker_init_fn=lambda number: 1 / 0))
    assert "1 / 0" in str(caught.value.__cause__)


def test_timeout():
    with pytest.raises(tm.TokenmillError, match=r"Worker 0 gave no batch in 0\.1 seconds"):
        list(forked(range(4), 1, collate_fn=stuck_until(list), timeout=0.1))


@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_outlive_a_pass_but_not_the_loader(persistent):
    loader = forked(range(8), 1, collate_fn=lambda _: os.getpid(), persistent_workers=persistent)
    assert len({*loader, *loader}) == (2 if persistent else 4)


def test_an_unfinished_pass_leaves_nothing_in_the_next():
    loader = forked(range(9), 1, collate_fn=sum, persistent_workers=True)
    unfinished = iter(loader)
    next(unfinished)
    assert list(loader) == [*range(9)]
    loader.close()


def test_set_pad_acts_from_the_next_batch():
    loader = forked([{"x": [1]}, {"x": []}] * 4, 2, backend="raw")
    batches = iter(loader)
    assert next(batches) == {"x": [[1], [0]]}
    loader.set_pad("x", 5)
    assert list(batches) == [{"x": [[1], [5]]}] * 3


def test_workers_are_seeded_apart_by_the_generator_then_initialised():
    def draws(**options):
        return list(forked(range(2), 1, collate_fn=lambda _: random.random(), **options))

    first, same, other = (draws(generator=np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert first == same != other
    assert first[0] != first[1]
    assert draws(worker_init_fn=random.seed) == [random.Random(n).random() for n in (0, 1)]


def test_spawn_explains_what_it_cannot_pickle():
    loader = forked(range(4), collate_fn=lambda rows: rows, multiprocessing_context="spawn")
    with pytest.raises(ConfigError, match="top of a module"):
        list(islice(loader, 1))


def test_workers_end_when_their_parent_is_killed():
    code = """import os, tokenmill as tm
for _ in tm.DataLoader(range(99), 1, num_workers=2, multiprocessing_context="fork"):
    os.kill(os.getpid(), 9)"""
    # The pipe closes only when the workers, which inherit it, have gone too.
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, timeout=30)
    assert done.returncode == -9
