"""What a file's name says about its content."""

from __future__ import annotations

import re

COMPRESSED = re.compile(r"(\.(gz|gzip|zst|zstd|bz2|xz|zlib|zz))+$", re.IGNORECASE)
# Markdown and the like: data beside other text, and documentation beside records.
PROSE = frozenset(["md", "markdown", "rst"])
# Neither set has pl, pt or so, which name the languages of parallel texts.
SIDE = frozenset(
    "py ipynb sh bash bat ps1 r js css yaml yml toml cfg ini conf cff bib log out err cls".split()  # noqa: SIM905
)
FOREIGN = frozenset(
    "png jpg jpeg gif webp bmp tif tiff ico svg mp3 wav flac ogg opus mp4 mkv webm mov avi "  # noqa: SIM905
    "pdf doc docx ppt pptx odt epub woff woff2 ttf pyc dll exe "
    "npy npz pkl pickle pth safetensors h5 hdf5 faiss".split()
)
# Data that has no reader. It is refused, since leaving it out would lose it.
UNREADABLE = frozenset(["7z", "rar", "lz4", "sqlite", "sqlite3", "avro", "orc"])
_FORMATS = {
    **dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl"),
    **dict.fromkeys(["txt", "text", *PROSE], "text"),
    **dict.fromkeys(["tfrecord", "tfrecords"], "tfrecord"),
    **dict.fromkeys(["arrow", "arrows", "feather"], "arrow"),
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz", "tzst"], "tar"),
    **dict.fromkeys(["xlsx", "xlsm", "xlsb", "xls", "ods"], "workbook"),
    **dict.fromkeys(["warc", "wet"], "warc"),
    **dict.fromkeys(["html", "htm", "xhtml"], "html"),
    **{name: name for name in ("json", "csv", "tsv", "parquet", "zip")},
}
_SHARD = re.compile(r"-\d+(-of-\d+)?$")  # As in train.tfrecord-00000-of-00100.


def suffix_of(name: str) -> str:
    """In lower case, without its dot, and before any suffix of compression."""
    _, dot, suffix = COMPRESSED.sub("", name.rpartition("/")[2]).lower().rpartition(".")
    return _SHARD.sub("", suffix) if dot else ""


def format_of(suffix: str) -> str | None:
    return _FORMATS.get(suffix)
