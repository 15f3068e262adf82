import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support import numbers_tokenizer, write_corpus

import tokenmill as tm
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.publish import publish
from tokenmill.corpus.writer import CorpusWriter

DTYPE = np.dtype("<u2")
OLD, NEW = [[1, 2], [3]], [[4], [5, 6]]  # Of equal sizes, so that a mix of the two would open.


def run_of(documents, first_line=1):
    lengths = np.array([len(ids) for ids in documents])
    lines = first_line + np.arange(len(documents))
    return Documents(np.concatenate(documents).astype(DTYPE), lengths, np.ones_like(lengths), lines)


def publish_until_killed(stage, path, step):
    """Publish in a child that gets SIGKILL before its `step`-th change to a folder."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def kill(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill)
            publish(stage, path)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def whole_documents(path):
    corpus = tm.Corpus(path)
    corpus.verify()
    return [document.tolist() for document in corpus]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_step_leaves_a_whole_corpus_or_none_and_a_rerun_completes(replacing):
    for step in itertools.count():
        path, stage = f"c{step}", Path(f"stage{step}")
        if replacing:
            write_corpus(path, OLD, vocab_size=8, masks=[[1, 1], [0]])
        writer = CorpusWriter(stage, DTYPE)
        writer.add(run_of(NEW), "new.jsonl")
        writer.finish(numbers_tokenizer(9))
        killed = publish_until_killed(stage, path, step)
        if os.path.exists(f"{path}.idx"):
            assert whole_documents(path) == (OLD if killed else NEW)
        else:
            with pytest.raises(tm.TokenmillError):
                tm.Corpus(path)
        publish(stage, path)
        assert (whole_documents(path), tm.Corpus(path).vocab_size) == (NEW, 9)
        assert not os.path.exists(f"{path}.mask")
        if not killed:
            break
    assert step >= 6


def test_a_writer_taken_up_from_a_snapshot_writes_the_same_files():
    documents = list(np.random.default_rng(0).integers(0, 9, (4, 400_000)))
    write_corpus("unbroken", documents)
    writer = CorpusWriter(Path("stage"), DTYPE)
    writer.add(run_of(documents[:2]), "unbroken.jsonl")
    state, _ = writer.snapshot()
    writer.add(run_of([[1] * 700_000]), "never journaled")
    writer.close()
    writer = CorpusWriter(Path("stage"), DTYPE, state)
    writer.add(run_of(documents[2:], first_line=3), "unbroken.jsonl")
    writer.finish(None)
    publish(Path("stage"), "c")
    for extension in ("bin", "idx", "origins", "json"):
        assert Path(f"c.{extension}").read_bytes() == Path(f"unbroken.{extension}").read_bytes()
