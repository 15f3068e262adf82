import pytest
from support import shared_file


@pytest.mark.parametrize(
    ("setting", "outcome"), [("", pytest.skip.Exception), ("required", pytest.fail.Exception)]
)
def test_missing_shared_data_skips_in_a_clone_and_fails_in_ci(monkeypatch, setting, outcome):
    monkeypatch.setenv("TOKENMILL_TEST_TOOLS", setting)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as caught:
        shared_file("no such file")
    assert caught.type is outcome
