"""Runs the named benchmarks, or all. Each is also a script of its own, with more options."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from corpora import corpus_file
from preprocess import GPT2


def python(*arguments: object) -> None:
    """A process for each, so that none inherits another's imports, threads or peak memory."""
    if code := subprocess.run([sys.executable, *map(str, arguments)]).returncode:
        sys.exit(code)


def on_prose(*scripts: str) -> None:
    source = ["--input", corpus_file("prose"), "--tokenizer", GPT2, "--append-eod"]
    with tempfile.TemporaryDirectory() as folder:
        python("-m", "tokenmill", "preprocess", *source, "--output-prefix", Path(folder, "prose"))
        for script in scripts:
            python(Path(__file__).with_name(script), Path(folder, "prose_text_document"))


def alone(script: str) -> None:
    python(Path(__file__).with_name(script))


def remote() -> None:
    on_prose("remote.py")
    for part in ("--builds", "--bytes"):
        python(Path(__file__).with_name("remote.py"), part)


BENCHMARKS = {
    "preprocess": partial(alone, "preprocess.py"),
    "serial": partial(alone, "serial.py"),
    "gil": partial(alone, "gil.py"),
    "rules": partial(alone, "rules.py"),
    "curate": partial(alone, "curate.py"),
    "search": partial(alone, "search.py"),
    "resume": partial(alone, "resume.py"),
    "cluster": partial(alone, "cluster.py"),
    "loader": partial(on_prose, "loader.py", "objectives.py", "order.py"),
    "collate": partial(alone, "collate.py"),
    "training": partial(alone, "training.py"),
    "recipe": partial(alone, "recipe.py"),
    "scoring": partial(alone, "scoring.py"),
    "chats": partial(alone, "chats.py"),
    "tuning": partial(alone, "tuning.py"),
    "viewer": partial(alone, "viewer.py"),
    "learning": partial(alone, "learning.py"),
    "ranks": partial(alone, "ranks.py"),
    "remote": remote,  # Needs the S3 server of `make test-tools`.
    "startup": partial(alone, "startup.py"),
    "scaling": partial(alone, "scaling.py"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from: {', '.join(BENCHMARKS)}")
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
