import pytest

from tokenmill.jobs import journal
from tokenmill.readers import records


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks from a small file, and a journal entry as often as the disk allows."""
    monkeypatch.setattr(records, "BLOCK_BYTES", 512)
    monkeypatch.setattr(journal, "_INTERVAL_SECONDS", 0)
