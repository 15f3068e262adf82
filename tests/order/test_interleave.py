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


def plain_counts(weights, samples):
    """Huffman's method one pair at a time, with ties going to the older node."""
    nodes = [(weight, source, None) for source, weight in enumerate(weights) if weight]
    made = len(weights)
    while len(nodes) > 1:
        left, right, *nodes = sorted(nodes)
        nodes.append((left[0] + right[0], made, (left, right)))
        made += 1
    counts, pending = [0] * len(weights), [(nodes[0], samples)]
    while pending:
        (total, number, children), count = pending.pop()
        if children is None:
            counts[number] = count
        else:
            to_left = int(Fraction(count * children[0][0], total) + Fraction(1, 2))
            pending += (children[0], to_left), (children[1], count - to_left)
    return counts


@settings(deadline=None, derandomize=True)
@given(
    st.sampled_from([4, 10**9, 10**18, 10**30])
    .flatmap(lambda most: st.lists(st.integers(0, most), min_size=1, max_size=40))
    .filter(any),
    st.integers(0, 10**12),
)
def test_the_tree_built_in_rounds_is_huffmans_at_any_size_of_weight(weights, samples):
    assert Interleave(weights).counts(samples) == plain_counts(weights, samples)
