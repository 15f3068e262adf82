"""What many tests need: small corpora, a small real tokenizer, and the command line."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill as tm
from tokenmill.cli.main import main
from tokenmill.corpus.documents import Documents
from tokenmill.corpus.index import dtype_for
from tokenmill.corpus.publish import publish
from tokenmill.corpus.writer import CorpusWriter
from tokenmill.tokenizers.base import Tokenizer

GOLDEN = Path(__file__).parent / "golden"
FROZEN = Path(__file__).parent / "frozen"
TOKENMILL = [sys.executable, "-m", "tokenmill"]


def shared_file(relative):
    """Third-party test data, which lies beside the project or not at all."""
    path = Path(__file__).parents[2] / "shared" / relative
    if not path.exists():
        skip_outside_ci(f"needs ../shared/{relative}")
    return path


def run_cli(*args):
    """Run a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def write_jsonl(path, records):
    """Each record is a dict, or a string that becomes its `text`."""
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def tiny_tokenizer():
    """A real byte-level BPE of a few hundred tokens, whose end-of-document id is 0."""
    from tokenmill.tokenizers.vocab_files import byte_level_bpe

    folder = GOLDEN / "megatron" / "input"
    return byte_level_bpe(folder / "tiny-vocab.json", folder / "tiny-merges.txt")


def make_corpus(folder, texts, name="corpus", tokenizer=None, **options):
    """A corpus of `texts` through the real build, with end-of-document tokens."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    source = write_jsonl(Path(folder, f"{name}.jsonl"), texts)
    options.setdefault("append_eod", True)
    built = tm.preprocess(source, Path(folder, name), tokenizer or tiny_tokenizer(), **options)
    return built.corpora[0]


def numbers_tokenizer(vocab_size, eod=None) -> Tokenizer:
    """Id i is the word `i`."""
    from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer

    vocab = {str(number): number for number in range(vocab_size)}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "0"},
    }
    config = {} if eod is None else {"eos_token": str(eod)}
    return HuggingFaceTokenizer(json.dumps(spec).encode(), config, "numbers")


def write_corpus(path, documents, vocab_size=None, eod=None, masks=None):
    """A corpus of exactly these ids. Document d comes from line d + 1 of `PATH.jsonl`."""
    dtype = dtype_for(vocab_size or 1 + max(max(ids, default=0) for ids in documents))
    lengths = np.array([len(ids) for ids in documents], np.int64)
    run = Documents(
        np.concatenate([np.asarray(ids, dtype) for ids in documents]),
        lengths[lengths > 0],
        (lengths > 0).astype(np.int64),
        np.arange(len(documents)) + 1,
        None if masks is None else np.concatenate([np.asarray(m, np.uint8) for m in masks]),
    )
    stage = Path(f"{path}.stage")
    writer = CorpusWriter(stage, dtype)
    writer.add(run, f"{path}.jsonl")
    writer.finish(numbers_tokenizer(vocab_size, eod) if vocab_size else None)
    publish(stage, str(path))
    shutil.rmtree(stage)
    return tm.Corpus(path)


def lines_run(function):
    """The lines of Python that a call runs on this thread: a measure of work that has no noise."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def hub_file(repository, name):
    """A file of a public model, from the cache if it is there."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def corpus_bytes(path):
    """The content of a corpus's data files."""
    ends = ("bin", "idx", "origins", "mask")
    return {end: file.read_bytes() for end in ends if (file := Path(f"{path}.{end}")).exists()}


def skip_outside_ci(reason):
    """Skip for want of something that a bare clone lacks. `.ci/run` makes that a failure."""
    outcome = pytest.fail if os.environ.get("TOKENMILL_TEST_TOOLS") == "required" else pytest.skip
    outcome(reason)


def missing_tool(what):
    skip_outside_ci(f"needs {what}: run make test-tools")


def with_loss(corpus, document=0):
    """The document's text, with [ and ] around what has loss."""
    runs = []
    for token, loss in zip(corpus[document], corpus.loss_mask(document), strict=True):
        if not runs or runs[-1][0] != loss:
            runs.append((loss, []))
        runs[-1][1].append(token)
    return "".join(
        ("[{}]" if loss else "{}").format(corpus.tokenizer.decode(r)) for loss, r in runs
    )
