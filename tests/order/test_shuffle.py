import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.order.shuffle import WindowShuffle
from tokenmill.order.stream import StreamOrder


def rows(samples, *, num_tokens, seq_length, seed=0):
    order = StreamOrder(num_tokens=num_tokens, seq_length=seq_length, seed=seed)
    return order.pieces(samples).starts // seq_length


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 500), st.integers(1, 9), st.integers(1, 9), st.integers(0, 2**63 - 1))
def test_every_epoch_has_each_item_once(size, block_items, window_blocks, key):
    shuffle = WindowShuffle(
        size=size, block_items=block_items, window_blocks=window_blocks, key=key
    )
    for epoch in shuffle.items_at(np.arange(3 * size)).reshape(3, size):
        assert sorted(epoch) == list(range(size))


def test_a_window_reads_only_its_own_blocks():
    shuffle = WindowShuffle(size=1003, block_items=10, window_blocks=8, key=1)
    blocks = shuffle.items_at(np.arange(1003)) // 10
    windows = np.split(blocks, range(80, 881, 80))
    assert [len(set(window)) for window in windows] == [8] * 11 + [13]


def test_version_1_of_the_order_is_fixed():
    assert rows(range(10), num_tokens=41, seq_length=4).tolist() == [8, 3, 0, 1, 2, 6, 5, 9, 7, 4]
    assert rows(range(10, 20), num_tokens=41, seq_length=4).tolist() == [
        5,
        2,
        6,
        8,
        1,
        4,
        7,
        0,
        9,
        3,
    ]
    first = rows(range(4), num_tokens=10**12, seq_length=1024, seed=7)
    assert first.tolist() == [550601898, 198057500, 335147588, 940989717]
    late = rows(range(10**10, 10**10 + 4), num_tokens=10**12, seq_length=1000)
    assert late.tolist() == [207987992, 409471639, 901396311, 262974430]


def test_the_order_does_not_depend_on_what_was_asked_before():
    shape = {"num_tokens": 10**6, "seq_length": 8}
    expected = rows(range(30_000), **shape)
    order = StreamOrder(**shape, seed=0)
    for start, stop in [(5, 9), (8190, 8197), (8190, 8198), (0, 3), (20_000, 30_000), (7, 7)]:
        assert (order.pieces(range(start, stop)).starts // 8).tolist() == [*expected[start:stop]]


def test_seeds_and_epochs_give_unrelated_orders():
    orders = np.concatenate(
        [rows(range(3000), num_tokens=4001, seq_length=4, seed=seed) for seed in range(3)]
    ).reshape(9, 1000)
    assert np.abs(np.corrcoef(orders) - np.eye(9)).max() < 0.12


@pytest.mark.parametrize("num_rows", [20_000, 600_000])  # One window, and four.
def test_neighbours_are_about_as_far_apart_as_in_a_full_permutation(num_rows):
    order = rows(range(num_rows), num_tokens=num_rows * 1024 + 1, seq_length=1024)
    # Two uniform draws lie a third of the range apart on average.
    assert np.abs(np.diff(order)).mean() / num_rows == pytest.approx(1 / 3, abs=0.02)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02
    # Rows that follow each other in the corpus seldom share a batch of 32.
    batch_of_row = np.argsort(order) // 32
    assert (np.diff(batch_of_row) == 0).mean() < 2 * 32 / min(num_rows, 2**17)
