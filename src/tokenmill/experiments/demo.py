"""The whole path on text that every Python has: the docstrings of its standard library."""

from __future__ import annotations

import ast
import json
import logging
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.core.errors import DataError
from tokenmill.core.files import StrPath, atomic_folder, atomic_write, storage_errors
from tokenmill.core.keys import derive_key
from tokenmill.core.locks import exclusive
from tokenmill.corpus.corpus import Corpus
from tokenmill.decoding.generation import generate
from tokenmill.experiments.registry import run_experiment
from tokenmill.prepare.preprocess import preprocess
from tokenmill.runs.folder import RunFolder
from tokenmill.tokenizers.base import text_problem
from tokenmill.tokenizers.training import train_byte_level_bpe

logger = logging.getLogger(__name__)

_EXPERIMENT = "lm.fast.Tiny"
_STEPS = 500
_FIRST_RELEASE = "lm.gpt.Tiny", 650  # A folder that it began goes on as it was.
_VOCAB_SIZE = 2048
_PROMPT = "Return the"
_DRAWS = 5
_MIN_DOCSTRINGS = 1000  # CPython 3.11 has about 8,000.
_TEST_FOLDERS = {"test", "tests", "idle_test"}


@dataclass(frozen=True, kw_only=True)
class Demo:
    """What the demo made."""

    corpus: Corpus
    experiment: str
    steps: int
    run_dir: Path
    sample: str


def run_demo(folder: StrPath = "tokenmill-demo") -> Demo:
    """Train a tokenizer, build a corpus, train a small GPT and draw a sample, all in `folder`.

    Nothing is downloaded. Each stage keeps what an earlier call finished, so a second call resumes.
    """
    root = Path(folder)
    text, tokenizer, run_dir = root / "docstrings.jsonl", root / "tokenizer", root / "run"
    with storage_errors(root):
        root.mkdir(parents=True, exist_ok=True)
    busy = f"another demo is running in {root}. Wait for it, or use another folder."
    with exclusive(root / ".demo.lock", busy):
        logger.info("1/4 Collecting the standard library's docstrings in %s", text)
        if not text.exists():
            _write_docstrings(Path(sysconfig.get_path("stdlib")), text)

        logger.info("2/4 Learning a byte-level BPE of %d tokens in %s", _VOCAB_SIZE, tokenizer)
        if not tokenizer.exists():
            with atomic_folder(tokenizer) as staged:
                train_byte_level_bpe(_read_texts(text), _VOCAB_SIZE).save(staged)

        logger.info("3/4 Building the corpus")
        corpus = preprocess(text, root / "docstrings", tokenizer, append_eod=True).corpora[0]

        record = RunFolder(run_dir).read_record()
        is_old = record is not None and record.config["model"]["kind"] == "gpt"
        name, steps = _FIRST_RELEASE if is_old else (_EXPERIMENT, _STEPS)
        logger.info("4/4 Training %s in %s", name, run_dir)
        run_experiment(name, run_dir, {"data.train": corpus.path, "train.steps": steps})
        # A draw ends with its document, which may be after a word.
        sample = max((generate(run_dir, _PROMPT, seed=seed) for seed in range(_DRAWS)), key=len)
    return Demo(corpus=corpus, experiment=name, steps=steps, run_dir=run_dir, sample=sample)


def _write_docstrings(library: Path, target: Path) -> None:
    files = {
        text: path.relative_to(library).as_posix()
        for path in _source_files(library)
        for text in _docstrings(path)
    }
    if len(files) < _MIN_DOCSTRINGS:
        raise DataError(
            f"{library} has only {len(files)} docstrings in its .py files, too few to train on. "
            "Use a Python that is installed with its library's source."
        )
    with atomic_write(target) as out:
        # Shuffled: a split takes the last documents for validation, which would all be about XML.
        for text in sorted(files, key=lambda text: derive_key("demo", text)):
            out.write(json.dumps({"file": files[text], "text": text}).encode() + b"\n")


def _source_files(library: Path) -> Iterator[Path]:
    """The library's own modules, without its tests and whatever was installed beside it."""
    for parent, folders, files in os.walk(library):
        if Path(parent) == library:
            folders[:] = sys.stdlib_module_names.intersection(folders)
            files = [name for name in files if Path(name).stem in sys.stdlib_module_names]
        folders[:] = sorted(set(folders) - _TEST_FOLDERS)
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".py"))


def _docstrings(path: Path) -> Iterator[str]:
    """Parsed, not imported: importing `antigravity` opens a browser."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
    except (OSError, SyntaxError, ValueError) as error:
        logger.warning("left out %s: %s", path, error)
        return
    for node in nodes:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            text = ast.get_docstring(node)
            if text and not text_problem(text):
                yield text
        nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))


def _read_texts(path: Path) -> list[str]:
    try:
        return [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    except (ValueError, LookupError, TypeError):
        raise DataError(
            f"{path} is not the demo's text. Remove it, or use another folder."
        ) from None
