"""Both forms of the mask, against a rule that is written out token by token."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from tokenmill.models.attention import BLOCK, attend, block_mask, dense_mask

ROWS = 2


def plain_mask(length, past, segments, sep):
    def sees(row, query, key):
        in_reach = key <= past + query or (sep is not None and key - past < sep[row])
        return in_reach and (segments is None or segments[row][key] == segments[row][past + query])

    keys = range(past + length)
    rows = [[[sees(r, q, k) for k in keys] for q in range(length)] for r in range(ROWS)]
    return torch.tensor(rows)[:, None]


@st.composite
def layouts(draw):
    """Segments come in any order and may come again, as padding and forgotten memory do."""
    length = draw(st.sampled_from([2, 128, 129, 256, 300, 384]))
    past = draw(st.sampled_from([0, 0, 1, 128, 150]))
    runs = st.lists(st.tuples(st.integers(-1, 4), st.sampled_from([1, 7, 127, 128, 256])))
    segments = [
        ([number for number, size in draw(runs) for _ in range(size)] + [1] * 600)[: past + length]
        for _ in range(ROWS)
    ]
    sep = [min(draw(st.sampled_from([0, 1, 127, 128, 200, 256])), length) for _ in range(ROWS)]
    return length, past, *draw(st.sampled_from([(segments, None), (None, sep), (segments, sep)]))


def both_masks(length, past, segments, sep):
    ids = torch.zeros(ROWS, length, dtype=torch.long)
    tensors = [None if each is None else torch.tensor(each) for each in (segments, sep)]
    return dense_mask(ids, past, *tensors, None), block_mask(ids, past, *tensors)


def spread(counts, numbers, shape):
    """Listed blocks as a mask of tokens."""
    listed = torch.arange(numbers.shape[-1]) < counts[..., None]
    blocks = torch.zeros_like(listed).scatter(-1, numbers.long(), listed)
    return blocks.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)[
        ..., : shape[0], : shape[1]
    ]


@settings(deadline=None, max_examples=60, derandomize=True)
@given(layouts())
def test_the_block_mask_and_the_dense_mask_follow_the_rule(layout):
    expected, (dense, blocks) = plain_mask(*layout), both_masks(*layout)
    assert torch.equal(dense, expected)
    shape = expected.shape[2:]
    rule = create_mask(blocks.mask_mod, ROWS, 1, *shape, device="cpu")
    assert torch.equal(rule, expected)
    # The kernel skips unlisted blocks, and does not ask the rule in full ones.
    partial = spread(blocks.kv_num_blocks, blocks.kv_indices, shape)
    full = spread(blocks.full_kv_num_blocks, blocks.full_kv_indices, shape)
    assert not (partial & full).any()
    assert torch.equal(full | (partial & rule), expected)


def test_packed_rows_and_prefixes_skip_as_many_blocks_as_torchs_own_search():
    packed = [[1] * 300 + [2] * 500 + [3] * 200 + [0] * 24, [1] * 1024]
    for segments, sep in (packed, None), (None, [700, 3]):
        blocks = both_masks(1024, 0, segments, sep)[1]
        searched = create_block_mask(blocks.mask_mod, ROWS, 1, 1024, 1024, device="cpu")
        assert torch.equal(blocks.kv_num_blocks, searched.kv_num_blocks)
        assert torch.equal(blocks.full_kv_num_blocks, searched.full_kv_num_blocks)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_grouped_queries_equals_the_dense_mask():
    torch.manual_seed(0)
    dense, blocks = both_masks(200, 0, [[1] * 90 + [2] * 110] * ROWS, [150, 0])
    query, (key, value) = torch.randn(ROWS, 4, 200, 16), torch.randn(2, ROWS, 2, 200, 16)
    found = flex_attention(query, key, value, block_mask=blocks, enable_gqa=True)
    torch.testing.assert_close(found, attend(query, key, value, dense, 0.0, None))
