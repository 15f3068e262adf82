"""Files that grow past the page cache."""

import errno
import os
import random
from contextlib import closing

import pytest
from support import make_corpus, tiny_tokenizer

import tokenmill as tm
from tokenmill.corpus import direct, summed
from tokenmill.corpus.summed import SummedFile, sums_of
from tokenmill.readers import records


@pytest.fixture(autouse=True)
def early(monkeypatch):
    monkeypatch.setattr(summed, "_CACHED_BYTES", 1000)
    monkeypatch.setattr(summed, "is_on_a_disk", lambda path: True)
    monkeypatch.setattr(direct, "_BUFFER_BYTES", 4 * direct._ALIGNMENT)


@pytest.mark.parametrize("alignment", [direct._ALIGNMENT, 100])  # A disk refuses the second.
def test_a_file_holds_all_after_each_flush_and_can_be_taken_up(tmp_path, monkeypatch, alignment):
    monkeypatch.setattr(direct, "_ALIGNMENT", alignment)
    rng, path, kept = random.Random(0), tmp_path / "file", b""
    for _ in range(6):
        with closing(SummedFile(path, len(kept))) as file:
            for _ in range(12):
                kept += (part := rng.randbytes(rng.choice([0, 7, 1 << 16, 1 << 18, 300_001])))
                file.write(part)
                if rng.random() < 0.3:
                    file.flush()
                    assert path.read_bytes() == kept
            file.flush()
            assert (path.read_bytes(), file.sums()) == (kept, sums_of(kept))
            file.write(bytes(400_000))  # As before a kill.


def test_a_write_that_failed_in_the_background_fails_every_flush(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    with closing(SummedFile(tmp_path / "file", 0)) as file:
        file.write(bytes(2000))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", full)
            file.write(bytes(direct._BUFFER_BYTES))
            with pytest.raises(OSError, match="full"):
                file.flush()
        with pytest.raises(OSError, match="full"):
            file.flush()


def test_an_interrupted_build_gives_the_same_files(tmp_path, monkeypatch):
    def interrupt(progress):
        if progress.documents > 1500:
            raise KeyboardInterrupt

    def files(name):
        return [path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/*_document.[bio]*"))]

    texts = [f"The wheel turns {number} times." for number in range(3000)]
    monkeypatch.setattr(records, "BLOCK_BYTES", 4000)
    with monkeypatch.context() as patch:
        patch.setattr(summed, "_CACHED_BYTES", 1 << 30)
        make_corpus(tmp_path / "cached", texts)
    source, tokenizer = tmp_path / "cached/corpus.jsonl", tiny_tokenizer()
    with pytest.raises(KeyboardInterrupt):
        tm.preprocess(source, tmp_path / "direct/a", tokenizer, append_eod=True, progress=interrupt)
    tm.preprocess(source, tmp_path / "direct/a", tokenizer, append_eod=True)
    assert files("direct") == files("cached") and len(files("direct")) == 3
