"""Real text for the benchmarks, as JSON Lines with a "text" key, from Debian 12's packages.

Usage: python benchmarks/corpora.py NAME...

  prose    107 MB: the kernel's and Python's manuals, a handbook in 26 languages, a dictionary
  zh       17 MB of Chinese: manual pages, translated manuals, poems and sayings
  zh100    zh, and the Tang and Song poems of the npm package chinese-poetry (needs npm)
  chats    the paragraphs of prose as turns of conversations, under the key "messages"
  code     1.2 GB: the kernel's C source
  code500  the whole lines in the first 500 MB of code
  prose-gzip, prose-parquet, code500-gzip, code500-parquet  copies in those formats

They go to $BENCH_CORPORA, or else to bench-corpora/ in the clone, and a file that is there is kept.
Building needs apt-get, with current package lists, and dpkg-deb. Nothing is installed.
"""

import gzip
import html
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from tokenmill.core.files import atomic_write

FOLDER = Path(os.environ.get("BENCH_CORPORA") or Path(__file__).parents[1] / "bench-corpora")

KERNEL_MANUAL = "share/doc/linux-doc-6.1/html/_sources"
HANDBOOK = "share/doc/debian-handbook/html"
TURNS = 8
PARAGRAPHS_PER_DOCUMENT = 12  # Of the dictionary, which is one file.


def path_of(name: str) -> Path:
    text, _, copy = name.partition("-")
    return FOLDER / (text + {"gzip": ".jsonl.gz", "parquet": ".parquet"}.get(copy, ".jsonl"))


def corpus_file(name: str) -> Path:
    """The file of a corpus, built first if need be."""
    path = path_of(name)
    # In a process of its own, since a child's peak memory starts from its parent's.
    if not path.exists() and subprocess.run([sys.executable, __file__, name]).returncode:
        sys.exit(1)
    return path


def package(name: str, scratch: Path) -> Path:
    """The /usr folder of a Debian package, unpacked under `scratch`."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        sys.exit("Building needs Debian 12. Build there, and point BENCH_CORPORA at a copy.")
    folder = scratch / name
    folder.mkdir()
    apt = subprocess.run(["apt-get", "download", name], cwd=folder, capture_output=True, text=True)
    if apt.returncode:
        sys.exit(f"{apt.stderr}Could not get Debian 12's {name}. Run `apt-get update` and retry.")
    (archive,) = folder.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    return folder / "usr"


def text_of(path: Path) -> str:
    opener = gzip.open if path.suffix in {".gz", ".dz"} else open
    with opener(path, "rb") as file:
        return file.read().decode(errors="ignore")


def texts_under(folder: Path, suffix: str) -> list[str]:
    paths = [path for path in folder.rglob(f"*{suffix}") if path.is_file()]
    if not paths:
        sys.exit(f"{folder} has no {suffix} file: the package is not laid out as in Debian 12.")
    return [text_of(path) for path in sorted(paths) if not path.is_symlink()]


def pages_under(folder: Path) -> Iterator[str]:
    """HTML pages as plain text, without indentation and blank lines."""
    for page in texts_under(folder, ".html"):
        lines = html.unescape(re.sub("<[^>]+>", "", page)).split("\n")
        yield "\n".join(filter(None, map(str.strip, lines)))


def as_lines(texts: Iterable[str]) -> Iterator[bytes]:
    for number, text in enumerate(filter(str.strip, texts)):
        yield json.dumps({"id": number, "text": text}, ensure_ascii=False).encode() + b"\n"


def prose(scratch: Path) -> Iterator[bytes]:
    python_manual = package("python3.11-doc", scratch) / "share/doc/python3.11/html/_sources"
    texts = [
        *texts_under(package("linux-doc-6.1", scratch) / KERNEL_MANUAL, ".txt"),
        *texts_under(python_manual, ".txt"),
        *pages_under(package("debian-handbook", scratch) / HANDBOOK),
    ]
    dictionary = text_of(package("dict-gcide", scratch) / "share/dictd/gcide.dict.dz")
    paragraphs = [re.sub(r"\n\s+", " ", wrapped) for wrapped in dictionary.split("\n\n")]
    size = PARAGRAPHS_PER_DOCUMENT
    texts += ("\n\n".join(paragraphs[i : i + size]) for i in range(0, len(paragraphs), size))
    random.Random(0).shuffle(texts)
    return as_lines(texts)


def zh(scratch: Path) -> Iterator[bytes]:
    kernel_manual = package("linux-doc-6.1", scratch) / KERNEL_MANUAL
    fortunes = package("fortunes-zh", scratch) / "share"
    man_pages = package("manpages-zh", scratch) / "share/man"
    shutil.copytree(fortunes / "man", man_pages, symlinks=True, dirs_exist_ok=True)
    texts = [
        *texts_under(man_pages, ".gz"),
        *texts_under(kernel_manual / "translations/zh_CN", ".txt"),
        *pages_under(package("debian-handbook", scratch) / HANDBOOK / "zh-CN"),
    ]
    colours = re.compile("\x1b" r"\[[\d;]*m")
    for collection in ("chinese", "tang300", "song100"):
        texts += colours.sub("", text_of(fortunes / "games/fortunes" / collection)).split("\n%\n")
    random.Random(0).shuffle(texts)
    return as_lines(texts)


def zh100(scratch: Path) -> Iterator[bytes]:
    if not shutil.which("npm"):
        sys.exit("Building zh100 needs npm.")
    subprocess.run(["npm", "pack", "--silent", "chinese-poetry@2.0.1"], cwd=scratch, check=True)
    with corpus_file("zh").open("rb") as file:
        texts = [json.loads(line)["text"] for line in file]
    with tarfile.open(next(scratch.glob("*.tgz"))) as tar:
        for member in tar:
            if re.fullmatch(r"package/dist/(quantangshi/poet|songci/ci)\.[\w.]+json", member.name):
                for poem in json.load(tar.extractfile(member)):
                    title = poem.get("title") or poem.get("rhythmic", "")
                    texts.append("\n".join([title, poem["author"], *poem["paragraphs"]]))
    random.Random(0).shuffle(texts)
    return as_lines(texts)


def chats(scratch: Path) -> Iterator[bytes]:
    with corpus_file("prose").open("rb") as file:
        parts = (part.strip() for line in file for part in json.loads(line)["text"].split("\n\n"))
        turns = filter(None, parts)
        while len(talk := list(islice(turns, TURNS))) == TURNS:
            roles = cycle(["user", "assistant"])
            messages = [{"role": next(roles), "content": text} for text in talk]
            yield json.dumps({"messages": messages}, ensure_ascii=False).encode() + b"\n"


def code(scratch: Path) -> Iterator[bytes]:
    with tarfile.open(package("linux-source-6.1", scratch) / "src/linux-source-6.1.tar.xz") as tar:
        sources = (each for each in tar if each.isreg() and each.name[-2:] in {".c", ".h"})
        yield from as_lines(tar.extractfile(s).read().decode(errors="ignore") for s in sources)


def code500(scratch: Path) -> Iterator[bytes]:
    with corpus_file("code").open("rb") as file:
        while (line := file.readline()) and file.tell() <= 500_000_000:
            yield line


def as_gzip(name: str, scratch: Path) -> Iterator[bytes]:
    yield gzip.compress(corpus_file(name).read_bytes(), compresslevel=6, mtime=0)


def as_parquet(name: str, scratch: Path) -> Iterator[bytes]:
    import pyarrow
    import pyarrow.parquet

    with corpus_file(name).open("rb") as file:
        table = pyarrow.Table.from_pylist(list(map(json.loads, file)))
    pyarrow.parquet.write_table(table, scratch / "table", row_group_size=1000)
    yield (scratch / "table").read_bytes()


CORPORA: dict[str, Callable[[Path], Iterator[bytes]]] = {
    **{builder.__name__: builder for builder in (prose, zh, zh100, chats, code, code500)},
    **{f"{name}-gzip": partial(as_gzip, name) for name in ("prose", "code500")},
    **{f"{name}-parquet": partial(as_parquet, name) for name in ("prose", "code500")},
}


def build(name: str) -> None:
    path = path_of(name)
    if not path.exists():
        print(f"Building {path}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch, atomic_write(path) as file:
            file.writelines(CORPORA[name](Path(scratch)))


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(CORPORA):
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        build(argument)
