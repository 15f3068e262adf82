import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from support import write_corpus
from torch.utils.data import DataLoader, IterableDataset

import tokenmill as tm
from tokenmill.loader.prefetch import Prefetcher

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("background") / "c", [range(170)])


def loader_of(corpus, **options):
    return tm.Loader(corpus, tm.Causal(4), batch_size=4, epochs=1, **options)


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def threads():
    return [thread for thread in threading.enumerate() if "tokenmill-prefetch" in thread.name]


def test_prefetch_is_bounded_and_an_error_arrives_at_its_step():
    built, broken = [], {3}

    def build(step):
        built.append(step)
        if step in broken:
            raise OSError(step)
        return step

    prefetcher = Prefetcher(4)
    assert [prefetcher.get(step, build) for step in (1, 2)] == [1, 2]
    with pytest.raises(OSError, match="3"):
        prefetcher.get(3, build)
    assert max(built) <= 7
    broken.clear()
    assert prefetcher.get(3, build) == 3


def test_a_prefetching_state_counts_only_what_was_consumed(corpus):
    expected, loader = ids(loader_of(corpus)), loader_of(corpus, prefetch=3)
    assert ids(islice(loader, 2)) == expected[:2]
    state, twin = loader.state_dict(), pickle.loads(pickle.dumps(loader))
    assert ids(islice(loader, 3)) == expected[2:5]
    loader.load_state_dict(state)
    assert ids(loader) == ids(twin) == expected[2:]


def test_threads_end_with_their_loader(corpus):
    loader = loader_of(corpus, prefetch=3)
    next(loader)
    started = threads()
    del loader
    gc.collect()
    for thread in started:
        thread.join(10)
    assert started
    assert not threads()


def test_a_forked_child_goes_on_with_threads_of_its_own(corpus):
    expected, loader = ids(loader_of(corpus)), loader_of(corpus, prefetch=2)
    next(loader)
    if (child := os.fork()) == 0:
        try:
            os._exit(ids(loader) != expected[1:])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert ids(loader) == expected[1:]


def test_torch_may_be_imported_late_and_a_busy_program_exits(corpus):
    program = f"""
import sys, tokenmill as tm
loader = tm.Loader({corpus.path!r}, tm.Causal(4), batch_size=4, prefetch=8)
next(loader)
assert "torch" not in sys.modules
from torch.utils.data import DataLoader
next(iter(DataLoader(loader, batch_size=None)))
assert loader.step == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (3, "fork"), (3, "spawn")])
def test_workers_keep_the_order_and_the_state_counts_what_arrived(corpus, workers, start):
    plain, loader = loader_of(corpus), loader_of(corpus, backend="torch", prefetch=2)
    assert ids([next(loader)]) == ids([next(plain)])
    batches = loader.to_torch(num_workers=workers, multiprocessing_context=start)
    for batch in batches:
        assert ids([batch]) == ids([next(plain)])
        assert batches.state_dict() == loader.state_dict() == plain.state_dict()
    assert loader.step == 11


@pytest.mark.parametrize(("before", "after"), [(0, 3), (2, 1), (3, 0)])
def test_two_ranks_get_each_sample_once_across_a_resume_on_other_workers(counting, before, after):
    corpus, seen = counting(385), []

    def batches(rank, workers):
        loader = loader_of(corpus, rank=rank, world_size=2)
        start = "fork" if workers else None
        return loader.to_torch(num_workers=workers, multiprocessing_context=start)

    for rank in range(2):
        first, resumed = batches(rank, before), batches(rank, after)
        own = ids(islice(first, 3))
        resumed.load_state_dict(first.state_dict())
        seen.append(own + ids(resumed))
    steps = [left + right for left, right in zip(*seen, strict=True)]
    assert steps == ids(loader_of(corpus))
    assert sorted(row[0] for step in steps for row in step) == list(range(0, 384, 4))


def test_a_second_loop_goes_on_where_the_first_stopped(corpus):
    batches = loader_of(corpus).to_torch(num_workers=2, multiprocessing_context="fork")
    assert ids(islice(batches, 3)) + ids(batches) == ids(loader_of(corpus))
    with pytest.raises(tm.TokenmillError, match="persistent_workers"):
        loader_of(corpus).to_torch(num_workers=2, persistent_workers=True)


def test_torchs_own_dataloader_gives_each_batch_once(corpus):
    loader = loader_of(corpus)
    assert isinstance(loader, IterableDataset)
    batches = DataLoader(loader, batch_size=None, num_workers=3, multiprocessing_context="fork")
    assert ids(batches) == ids(loader_of(corpus))


def test_pinning_says_what_it_lacks(corpus, monkeypatch):
    with pytest.raises(tm.TokenmillError, match="backend"):
        loader_of(corpus, pin_memory=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(tm.TokenmillError, match="needs a CUDA or XPU"):
        loader_of(corpus, backend="torch", pin_memory=True)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_threads_that_share_a_loader_get_each_batch_once(corpus, prefetch):
    loader = loader_of(corpus, prefetch=prefetch)
    build, meeting = loader._build, threading.Barrier(3)

    def slowly(draw):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.05)  # Lets in any other thread that can get this far.
        return build(draw)

    loader._build = slowly
    with ThreadPoolExecutor(3) as pool:
        batches = [batch for part in pool.map(ids, [loader] * 3) for batch in part]
    assert sorted(batches) == sorted(ids(loader_of(corpus)))
