"""Finds a benchmark's files, here or on the hub, and reads their rows with their lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError, DataError, did_you_mean
from tokenmill.core.files import StrPath
from tokenmill.evaluate.benchmark_sets import SETS, BenchmarkSet, Row
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.rows import rows_in

Named = Mapping[str, StrPath | None] | Sequence[str] | str
WHOLE_FILES = ReadOptions(document_per="file")  # So that no newline of a plain text goes unscored.
_ARTICLE = re.compile(r"(?m)(?<=\n \n)(?= = [^=\n][^\n]* = \n \n)")


def named_files(benchmarks: Named) -> dict[str, StrPath | None]:
    """From a mapping, or from words that are NAME, NAME=FILE or a FILE of one's own questions."""
    found: dict[str, StrPath | None] = {}
    if isinstance(benchmarks, Mapping):
        pairs = list(benchmarks.items())
    else:
        words = (
            re.split(r"[\s,]+(?=[\w-]+(?:=|[\s,]|$)|\.{0,2}/)", benchmarks)
            if isinstance(benchmarks, str)
            else benchmarks
        )
        pairs = [_name_and_file(os.fspath(word)) for word in words if word]
    for given, file in pairs:
        name = given.lower().replace("-", "_")
        name = name if name in SETS else given
        if name in found or name == "text":
            raise ConfigError(f"The name {name!r} is taken. Give each benchmark a name of its own.")
        if not file and name not in SETS:
            raise ConfigError(
                f"There is no benchmark or file {name!r}. {did_you_mean(name, SETS)} For questions "
                "of your own, write NAME=FILE."
            )
        found[name] = file or None
    return found


def _name_and_file(word: str) -> tuple[str, StrPath | None]:
    name, equals, file = word.partition("=")
    if equals and not file:
        raise ConfigError(f"{word} names no file. Add its path, or leave the = out.")
    if not equals and word not in SETS and os.path.isfile(word):
        return os.path.basename(word).partition(".")[0], word
    return name, os.path.expanduser(file) or None


def hub_files(name: str, benchmark: BenchmarkSet, split: str) -> list[Path]:
    """They stay in the hub's cache, where a machine without a network finds them."""
    from huggingface_hub import snapshot_download

    pattern, repository = f"{benchmark.folder}*{split}*.parquet", benchmark.repository
    advice = f"Download its {split} split, and pass it as {name}=FILE."
    try:
        folder = Path(snapshot_download(repository, repo_type="dataset", allow_patterns=pattern))
    except Exception as error:  # The library lets its HTTP client's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"The Hugging Face hub did not give {repository} ({cause}). {advice}"
        ) from None
    files = [x for x in folder.rglob("*") if fnmatchcase(x.relative_to(folder).as_posix(), pattern)]
    if not files:
        raise DataError(f"The data set {repository} has no files {pattern}. {advice}")
    return sorted(files)


def read_rows(
    files: Any, options: ReadOptions = WHOLE_FILES, keys: Sequence[str] | None = None
) -> Iterator[tuple[str, Row]]:
    """Each with its file and line."""
    for source in find_inputs(files, options):
        labels = None if keys else _labels_beside(source.path)
        count = 0
        for count, (place, fields) in enumerate(rows_in(source, keys), 1):
            if labels and count <= len(labels):
                fields.setdefault("label", labels[count - 1])
            yield place, Row(fields)
        if labels and len(labels) != count:
            raise DataError(
                f"{source.name} has {count:,} rows, and the file of labels beside it "
                f"{len(labels):,}. Copy both again."
            )


def _labels_beside(path: str) -> list[str] | None:
    """PIQA's authors publish `valid-labels.lst` beside `valid.jsonl`."""
    file = Path(path).with_name(f"{Path(path).name.partition('.')[0]}-labels.lst")
    if not file.is_file():
        return None
    return [row["text"] for _, row in read_rows([file], ReadOptions(input_format="text"), ["text"])]


def read_pages(files: Any) -> Iterator[tuple[str, str]]:
    """WikiText's articles. Plain text, and the hub's table of its lines, are cut at the titles."""
    lines, first = [], ""
    for place, row in read_rows(files):
        try:
            if "text" not in row:
                yield place, row["page"]
            else:
                first = first or place
                lines.append(row["text"] or " \n")
        except DataError as error:
            raise DataError(f"{place}: {error}. Fix it.") from None
    pages = _ARTICLE.split("".join(lines).replace("\r\n", "\n"))
    yield from ((first, page) for page in pages if page)
