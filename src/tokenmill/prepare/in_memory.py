"""A corpus made from texts on the spot, which leaves no files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from typing import Any

from tokenmill.core.errors import ConfigError
from tokenmill.core.files import StrPath
from tokenmill.corpus.corpus import Corpus
from tokenmill.prepare.preprocess import preprocess
from tokenmill.tokenizers.base import Tokenizer


def corpus_from_texts(
    texts: StrPath | Iterable[Any],
    tokenizer: StrPath | Tokenizer,
    *,
    name: str = "texts",
    **options: Any,
) -> Corpus:
    """The corpus that `preprocess` would build from the same arguments, held in memory.

    `texts` is anything that `preprocess` reads, but the strings in a list are texts and not paths.
    One bare string is a path.
    """
    if isinstance(texts, list | tuple) and not any(isinstance(each, os.PathLike) for each in texts):
        texts = iter(texts)
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        built = preprocess(texts, os.path.join(folder, "texts"), tokenizer, **options).corpora
        if len(built) != 1:
            raise ConfigError(
                f"These options make {len(built)} corpora, and corpus_from_texts returns one. "
                "Give one key as json_keys."
            )
        corpus = Corpus(built[0].path, in_memory=True)
        corpus.forget_files(name)
    return corpus
