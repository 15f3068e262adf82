import pytest


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    """Each test names its corpora by short relative paths, which messages then repeat."""
    monkeypatch.chdir(tmp_path)
