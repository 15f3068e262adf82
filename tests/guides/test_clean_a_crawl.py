import gzip
import shutil

from guide_runner import run_page
from support import shared_file

import tokenmill as tm


def test_a_real_crawl_is_curated_explained_and_built(tmp_path):
    web, crawl = shared_file("data/web"), tmp_path / "crawl"
    crawl.mkdir()
    for name in "whirlwind/whirlwind.warc.wet.gz", "dolma/sample-0000.warc.gz":
        shutil.copy(web / name, crawl)
    pages = gzip.decompress((web / "c4-wimbd/c4-sample.00000-of-00001.json.gz").read_bytes())
    (crawl / "pages.jsonl").write_bytes(pages)
    (tmp_path / "gsm8k.jsonl").write_bytes(
        gzip.decompress((web / "evals/gsm8k_test-1.jsonl.gz").read_bytes())
    )
    curated, why, again, own, dropped, built = run_page("docs/manual/clean-a-crawl.md", tmp_path)

    assert "gopher_short_doc" in curated and "Read 2 files as warc" in curated
    assert "pages.jsonl:8: dropped as" in why and "the limit of" in why
    assert "Deciding again" in again
    assert "--filter" in own and "pages.jsonl:" in dropped
    curation, corpus = tm.Curation(tmp_path / "clean"), tm.Corpus(tmp_path / "web_text_document")
    origins = {corpus.origin(number) for number in range(len(corpus))}
    assert 500 < len(origins) == curation.counts["kept"] < 900
    assert origins.isdisjoint(drop[:2] for drop in curation.dropped())
    assert f"{len(corpus):,} documents" in built
