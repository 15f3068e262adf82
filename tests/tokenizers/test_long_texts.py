import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny_tokenizer

from tokenmill.tokenizers.long_texts import added_tokens_allow_cuts, encode_in_pieces

WORDS = st.sampled_from(["the", "a", " ", " ", "  ", "\n", "'ll", "é", "7", "<|endoftext|>"])
TOKENIZER = tiny_tokenizer()


@settings(deadline=None, derandomize=True)
@given(st.lists(st.lists(WORDS, max_size=40).map("".join), max_size=4), st.integers(1, 9))
def test_pieces_give_the_ids_of_the_whole(texts, max_chars):
    encoded = encode_in_pieces(TOKENIZER.encode_reference, texts, max_chars, np.dtype("u2"))
    assert [row.tolist() for row in encoded.rows()] == TOKENIZER.encode_batch(texts)


def test_an_added_token_that_touches_a_cut_forbids_cuts():
    assert added_tokens_allow_cuts([{"content": "<mask>", "rstrip": True}, {"content": "   "}])
    for token in ({"content": "New York"}, {"content": " b"}, {"content": "b", "rstrip": True}):
        assert not added_tokens_allow_cuts([token])
