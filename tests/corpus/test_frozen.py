"""Every later release must read this corpus. Never rebuild it."""

from support import FROZEN

import tokenmill as tm


def test_version_1_opens_and_verifies():
    corpus = tm.Corpus(FROZEN / "corpus-v1" / "sample_text_document")
    assert "all 5,399 bytes of 5 files match" in " ".join(corpus.verify())
    assert corpus[0].tolist() == [364, 283, 325, 14, 0]
    texts = [corpus.tokenizer.decode(document) for document in corpus]
    assert texts == ["The mill turns.<|endoftext|>", "", "Grüße, 世界<|endoftext|>"]
    assert [corpus.origin(n) for n in range(3)] == [("input.jsonl", line) for line in (1, 2, 5)]
    assert (corpus.vocab_size, corpus.special_ids) == (391, {"bos": 0, "eos": 0, "eod": 0})
    assert corpus.describe()["counts"] == {"empty_documents": 1, "skipped_records": 1}
    assert corpus.fingerprint == "685cce37437a1e97d43f785dbb20d4b7"
    assert corpus.tokenizer.fingerprint == "c3643077bcfe763a5992438076e1dbf5"


def test_version_1_with_shards_and_an_append_opens_and_verifies():
    corpus = tm.Corpus(FROZEN / "corpus-v1-shards" / "sample_text_document")
    corpus.verify()
    assert [ids.tolist() for ids in corpus] == [[1, 2, 9], [], [3, 9], [4, 5, 6, 9], [7, 9]]
    assert (corpus.describe()["shards"], corpus.origin(4)) == (3, ("b.jsonl", 1))
