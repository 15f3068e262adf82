"""Runs the named benchmarks, or all. Each is also a script of its own, with more options."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from corpora import corpus_file
from preprocess import GPT2


def python(*arguments: object) -> None:
    """A process for each, so that none inherits another's imports, threads or peak memory."""
    if code := subprocess.run([sys.executable, *map(str, arguments)]).returncode:
        sys.exit(code)


def preprocess() -> None:
    python(Path(__file__).with_name("preprocess.py"))


def on_prose(*scripts: str) -> None:
    source = ["--input", corpus_file("prose"), "--tokenizer", GPT2, "--append-eod"]
    with tempfile.TemporaryDirectory() as folder:
        python("-m", "tokenmill", "preprocess", *source, "--output-prefix", Path(folder, "prose"))
        for script in scripts:
            python(Path(__file__).with_name(script), Path(folder, "prose_text_document"))


def loader() -> None:
    on_prose("loader.py", "objectives.py", "order.py")


def remote() -> None:
    """Needs the S3 server of `make test-tools`."""
    on_prose("remote.py")


def resume() -> None:
    python(Path(__file__).with_name("resume.py"))


def training() -> None:
    python(Path(__file__).with_name("training.py"))


def collate() -> None:
    python(Path(__file__).with_name("collate.py"))


def cluster() -> None:
    python(Path(__file__).with_name("cluster.py"))


def learning() -> None:
    python(Path(__file__).with_name("learning.py"))


BENCHMARKS = {
    each.__name__: each
    for each in (preprocess, resume, cluster, loader, collate, training, learning, remote)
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
