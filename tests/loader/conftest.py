import pytest
from support import write_corpus


@pytest.fixture
def counting(tmp_path):
    """Makes a corpus whose token at position p is p, in documents of 7."""

    def make(num_tokens, name="counting"):
        ids = list(range(num_tokens))
        return write_corpus(tmp_path / name, [ids[i : i + 7] for i in range(0, num_tokens, 7)])

    return make
