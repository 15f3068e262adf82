from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.order.interleave import Interleave, whole_weights


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any), st.integers(0, 10**15))
def test_dealing_agrees_with_counting_and_stays_near_the_exact_share(weights, first):
    tree = Interleave(weights)
    dealt = {
        place: (source, start + n)
        for source, start, places in tree.deal(first, range(60))
        for n, place in enumerate(places)
    }
    counts = tree.counts(first)
    for place in range(60):
        source, sample = dealt[place]
        assert sample == counts[source] and weights[source]
        counts[source] += 1
        assert counts == tree.counts(first + place + 1)
        for count, weight in zip(counts, weights, strict=True):
            error = abs(count - Fraction((first + place + 1) * weight, sum(weights)))
            assert error < (1 if len(weights) <= 3 else 2)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 99)), min_size=1, max_size=9))
def test_until_stops_at_the_first_limit(sources):
    weights, limits = zip(*sources, strict=True)
    tree = Interleave(weights)
    stop = tree.until(limits)
    for samples, left in (stop - 1, 1), (stop, 0):
        assert min(a - b for a, b in zip(limits, tree.counts(samples), strict=True)) == left


def test_decimal_weights_are_exact():
    assert whole_weights([0.3, 0.1, 0]) == whole_weights([3, 1, 0]) == [3, 1, 0]
