"""Files that change under an open corpus."""

import os
import shutil
import time
from pathlib import Path

import pytest
from support import write_corpus

import tokenmill as tm
from tokenmill.core.errors import DataError


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, token in ("a", 1), ("b", 2):
        write_corpus(tmp_path / name, [[token] * 5000] * 4)
        os.utime(f"{name}.bin", (0, 0))
    clock = iter(range(10**9))
    monkeypatch.setattr(time, "perf_counter", lambda: 1e9 * (next(clock) // 2))  # Looks are free.


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda: os.truncate("a.bin", 10),
        lambda: os.truncate("a.idx", 0),
        lambda: shutil.copyfile("b.bin", "a.bin"),
    ],
)
def test_a_file_that_is_cut_or_copied_over_is_an_error(change, is_bare):
    if is_bare:
        Path("a.json").unlink()
    corpus = tm.Corpus("a")
    assert corpus[3][-1] == 1
    change()
    with pytest.raises(DataError, match=r"a\.(bin|idx) was cut or written to while it was open"):
        corpus[3]


@pytest.mark.parametrize("change", [os.utime, os.remove, lambda path: os.replace("b.bin", path)])
def test_a_file_that_is_touched_removed_or_replaced_reads_as_before(change):
    corpus = tm.Corpus("a")
    change("a.bin")
    assert set(corpus[3]) == {1}
