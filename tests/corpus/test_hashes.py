import numpy as np
import pytest

from tokenmill.core import utf8
from tokenmill.corpus.documents import Documents


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_the_kernel_hashes_documents_of_every_length_as_xxhash_does(monkeypatch, dtype):
    rng = np.random.default_rng(0)
    lengths = np.array([*range(1100), 2047, 2048, 2049, 70_001])
    tokens = rng.integers(0, 1 << 31, lengths.sum()).astype(dtype)
    mask = rng.integers(0, 256, len(tokens), np.uint8)
    hashes = []
    for least in (0, 1 << 40):
        monkeypatch.setattr(utf8, "KERNEL_BYTES", least)
        hashes.append(Documents(tokens, lengths, np.ones_like(lengths), lengths, mask).content_hash)
    assert hashes[0] == hashes[1]
