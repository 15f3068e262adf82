from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.order.permutation import permute, subkeys


def permuted(indices, size, key):
    indices = np.array(indices, np.int64)
    return permute(indices, size, np.full(len(indices), key, np.uint64)).tolist()


def permute_reference(index, size, key):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    bits = max(4, (size - 1).bit_length())
    while True:
        a, b = 2 ** (bits // 2), 2 ** (bits - bits // 2)
        high, low = divmod(index, b)
        for turn in range(1, 9):
            noise = mix((low + turn * 0x9E3779B97F4A7C15) % 2**64 ^ key)
            high, low, a, b = low, (high + noise) % a, b, a
        index = high * b + low
        if index < size:
            return index


keys = st.integers(0, 2**64 - 1)


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 3000), keys)
def test_every_index_comes_once(size, key):
    assert sorted(permuted(range(size), size, key)) == list(range(size))


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 2**62), keys)
def test_it_equals_the_plain_version_at_any_size(size, key):
    indices = [0, size // 3, size - 1]
    assert permuted(indices, size, key) == [permute_reference(i, size, key) for i in indices]


def test_all_orders_of_five_items_are_equally_likely():
    draws = 24_000
    indices = np.tile(np.arange(5), draws)
    orders = permute(indices, 5, subkeys(0, np.arange(draws).repeat(5))).reshape(draws, 5)
    counts = np.array(list(Counter(map(tuple, orders.tolist())).values()))
    assert len(counts) == 120
    assert ((counts - 200) ** 2 / 200).sum() < 173  # Chi-squared, 119 degrees, p = 0.001.


def test_keys_do_not_repeat_between_neighbouring_seeds_and_epochs():
    found = np.concatenate([subkeys(seed, np.arange(100)) for seed in range(100)])
    assert len(np.unique(found)) == 10_000
