import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.core import read_ahead
from tokenmill.core.read_ahead import ReadAhead

CONTENT = np.random.default_rng(0).bytes(5000)
PLACES = st.integers(0, 5100)


@pytest.fixture(autouse=True, scope="module")
def small_ranges():
    sizes = {"RANGE_BYTES": 256, "_KEPT_BYTES": 2048, "_LEAST_BYTES": 8, "_STREAK_BYTES": 64}
    with pytest.MonkeyPatch.context() as patch:
        for name, size in sizes.items():
            patch.setattr(read_ahead, name, size)
        yield


def opened():
    fetched = []

    def fetch(start, stop):
        fetched.extend(range(start, stop))
        return CONTENT[start:stop]

    return ReadAhead(len(CONTENT), fetch), fetched


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(PLACES | st.tuples(st.integers(-1, 700)) | st.lists(st.tuples(PLACES, PLACES))))
def test_any_seeks_reads_and_hints_give_the_bytes_of_a_file(calls):
    file, plain = opened()[0], io.BytesIO(CONTENT)
    for call in calls:
        if isinstance(call, int):
            assert file.seek(call) == plain.seek(call)
        elif isinstance(call, tuple):
            assert (file.read(*call), file.tell()) == (plain.read(*call), plain.tell())
        else:
            file.expect(call)


@pytest.mark.parametrize("size", [1, 50, 1000, -1])
def test_reading_on_fetches_each_byte_once(size):
    file, fetched = opened()
    assert b"".join(iter(lambda: file.read(size), b"")) == CONTENT
    assert sorted(fetched) == list(range(len(CONTENT)))


def test_two_columns_read_by_turns_fetch_only_their_own_bytes():
    file, fetched = opened()
    file.expect([(3000, 4500), (100, 1600)])
    for at in range(0, 1500, 100):
        for first in (100, 3000):
            file.seek(first + at)
            assert file.read(100) == CONTENT[first + at : first + at + 100]
    assert sorted(fetched) == [*range(100, 1600), *range(3000, 4500)]
