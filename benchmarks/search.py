"""The index beside tokengrams and infini-gram on `prose`, alone on `code`, and `steps_of`.

Usage: python benchmarks/search.py [prose] [code]
"""

import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from corpora import corpus_file
from measure import alternate
from preprocess import GPT2
from scaling import TOKENMILL, cost_of

import tokenmill as tm

QUERIES = 2000
TOKENGRAMS = "import tokengrams; tokengrams.MemmapIndex.build('c_text_document.bin', 'tokengrams')"
# Only its sorting is timed: it skips tokenizing when it finds the ids.
INFINI_GRAM = ["-m", "infini_gram.indexing", "--mem", "16", "--ulimit", "1024"]


def built(name: str, folder: Path) -> tm.Corpus:
    flags = ["--input", corpus_file(name), "--tokenizer", GPT2, "--append-eod"]
    flags += ["--output-prefix", folder / "c"]
    subprocess.run([sys.executable, *TOKENMILL, "preprocess", *flags], capture_output=True)
    return tm.Corpus(folder / "c_text_document")


def build_cost(folder: Path, output: str, arguments: list[object]) -> float:
    (folder / output).unlink(missing_ok=True)
    return cost_of(arguments, folder).cpu_seconds


def queries_of(corpus: tm.Corpus, size: int, count: int) -> list[list[int]]:
    """Drawn by token, so common ones come more often. None holds the end of a document."""
    tokens, rng = corpus.arrays()[0], random.Random(0)
    drawn = (tokens[at : at + size].tolist() for at in rng.sample(range(len(tokens) - size), count))
    return [ids for ids in drawn if corpus.special_ids["eod"] not in ids]


def microseconds(function, queries) -> float:
    start = time.perf_counter()
    for query in queries:
        function(query)
    return (time.perf_counter() - start) / len(queries) * 1e6


def report_queries(index: tm.Index) -> None:
    texts = list(map(index.corpus.tokenizer.decode, queries_of(index.corpus, 5, 200)))
    passage = "".join(texts)
    index.count("warm")
    for what, function, queries in [
        ("count of five tokens", index.count, queries_of(index.corpus, 5, QUERIES)),
        ("count of their text", index.count, texts),
        ('count and first ten of "e"', lambda x: (index.count(x), index.find(x, 10)), ["e"]),
        ("spans of 1,000 tokens", index.spans, [passage]),
    ]:
        median = alternate({what: partial(microseconds, function, queries)})[what]
        print(f"  {what}: {median:,.1f} µs", flush=True)


def on_prose(folder: Path) -> None:
    import tokengrams
    from infini_gram.engine import InfiniGramEngine

    corpus, peer = built("prose", folder), folder / "infini"
    peer.mkdir()
    offsets = corpus.token_offsets(np.arange(len(corpus)))
    np.insert(corpus.arrays()[0], offsets, 0xFFFF).tofile(peer / "tokenized.0")
    (2 * (offsets + np.arange(len(corpus)))).tofile(peer / "offset.0")
    builds = {
        "tokenmill": ("c_text_document.index", [*TOKENMILL, "index", corpus.path]),
        "tokengrams": ("tokengrams", ["-c", TOKENGRAMS]),
        "infini-gram": ("infini/table.0", [*INFINI_GRAM, "--data_dir", peer, "--save_dir", peer]),
    }
    build_cost(folder, *builds["tokenmill"])  # Compiles the kernels.
    seconds = alternate({name: partial(build_cost, folder, *each) for name, each in builds.items()})
    index = tm.Index(corpus)
    counts = {
        "tokenmill": index.count,
        "tokengrams": tokengrams.MemmapIndex(f"{corpus.path}.bin", f"{folder}/tokengrams").count,
        "infini-gram": InfiniGramEngine(str(peer), corpus.special_ids["eod"]).count,
    }
    queries = queries_of(corpus, 5, QUERIES)
    for ids in queries:
        ours, first, second = (count(ids) for count in counts.values())
        assert ours == first == second["count"], ids
    times = alternate({name: partial(microseconds, f, queries) for name, f in counts.items()})
    print(f"prose, {corpus.num_tokens:,} tokens, equal counts, medians of 5")
    for name, (output, _) in builds.items():
        size = (folder / output).stat().st_size / corpus.num_tokens
        ratio = seconds[name] / seconds["tokenmill"]
        print(
            f"  {name:<12} build {seconds[name]:6.2f} CPU s ({ratio:.1f}x)"
            f"  count {times[name]:6.1f} µs ({times[name] / times['tokenmill']:.1f}x)"
            f"  {size:.2f} bytes a token"
        )
    report_queries(index)

    loader = tm.Loader(corpus, tm.Causal(1024), batch_size=512)
    steps_of = partial(loader.steps_of, corpus, until=10**12 // (1024 * 512))
    documents = random.Random(0).sample(range(len(corpus)), 20)
    median = alternate({"": partial(microseconds, steps_of, documents)})[""]
    answers = sum(len(steps_of(each)) for each in documents) // len(documents)
    print(f"  steps_of in 10^12 tokens: {median / 1000:.1f} ms for {answers:,} steps, on average")


def on_code(folder: Path) -> None:
    corpus = built("code", folder)
    cost = cost_of([*TOKENMILL, "index", corpus.path], folder)
    rate = corpus.num_tokens / cost.cpu_seconds / 1e6
    print(f"code, {corpus.num_tokens:,} tokens")
    print(f"  build {cost.cpu_seconds:.1f} CPU s ({rate:.1f} M/s), {cost.own_bytes / 1e6:,.0f} MB")
    report_queries(tm.Index(corpus))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["prose", "code"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"prose": on_prose, "code": on_code}[part](Path(scratch))
