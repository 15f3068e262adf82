"""`preprocess`: checks a call, and makes a job of it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.jobs.threads import thread_count
from tokenmill.prepare.build import Built, build
from tokenmill.prepare.calls import Call
from tokenmill.prepare.filters import Filter, find_filter
from tokenmill.prepare.layouts.presets import PRESETS
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import Selector
from tokenmill.prepare.staging import Job, Progress
from tokenmill.readers.inputs import FileInput, find_inputs
from tokenmill.readers.options import ReadOptions
from tokenmill.readers.records import Input
from tokenmill.tokenizers.base import Tokenizer, text_problem
from tokenmill.tokenizers.engines import REFERENCE
from tokenmill.tokenizers.loading import load_tokenizer


def preprocess(
    inputs: StrPath | Iterable[Any],
    output_prefix: StrPath,
    tokenizer: StrPath | Tokenizer,
    *,
    json_keys: str | Sequence[str] | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    records_key: str | None = None,
    document_per: str | None = None,
    prompt_key: str | None = None,
    chat: bool = False,
    chat_template: str | None = None,
    preset: str | None = None,
    filter: str | Filter | None = None,
    split_sentences: bool = False,
    keep_newlines: bool = False,
    lang: str = "english",
    presplit_sentences: bool = False,
    prepend_bos: bool = False,
    append_eod: bool = False,
    eod_token: str | None = None,
    apply_template: bool = False,
    literal_special_tokens: bool | None = None,
    on_bad_record: str = "fail",
    workers: int | None = None,
    engine: str = "auto",
    ray_address: str | None = None,
    shard_tokens: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> Built:
    """Tokenize `inputs` into the corpus `{output_prefix}_{key}_document` for each key. The keyword
    arguments are the flags of `tokenmill preprocess`. The result has `corpora`, a `Corpus` for each
    key, and `engine`, the name of the one that ran, or None if they were up to date.

    The same call again continues an interrupted build.
    """
    if json_keys is None:
        json_keys = "messages" if chat else "text"
    usual = PRESETS[preset].read if preset in PRESETS else {}
    recipe = Recipe(
        reading=ReadOptions(
            input_format=input_format or usual.get("input_format"),
            encoding=encoding,
            delimiter=delimiter,
            quoting=quoting,
            records_key=records_key,
            document_per=document_per or usual.get("document_per"),
        ),
        json_keys=(json_keys,) if isinstance(json_keys, str) else tuple(json_keys),
        prompt_key=prompt_key,
        chat=chat,
        chat_template=chat_template,
        preset=preset,
        filter=None if filter is None else find_filter(filter),
        split_sentences=split_sentences,
        keep_newlines=keep_newlines,
        lang=lang,
        presplit_sentences=presplit_sentences,
        prepend_bos=prepend_bos,
        append_eod=append_eod,
        eod_token=eod_token,
        apply_template=apply_template,
        literal_special_tokens=literal_special_tokens,
        on_bad_record=on_bad_record,
        shard_tokens=shard_tokens,
    )
    if engine not in ("auto", REFERENCE):
        raise ConfigError(f"engine is {engine!r}. Give auto or reference.")
    if workers is not None:
        require_whole(1, workers=workers)
    loaded = load_tokenizer(tokenizer)
    # Refuses what the tokenizer or the installation lacks, before anything is read or written.
    select = Selector(recipe, loaded)
    sources = find_inputs(inputs, recipe.reading)
    _check_paths(sources, os.fspath(output_prefix), recipe)
    job = Job(
        inputs=sources,
        select=select,
        recipe=recipe,
        tokenizer=loaded,
        call=Call.of(sources, recipe, loaded),
        workers=thread_count(workers),
        progress=progress,
    )
    prefix = os.fspath(output_prefix)
    with ExitStack() as held:
        if ray_address is not None:
            from tokenmill.jobs.connection import connect

            _check_for_ray(job, prefix, append)
            cluster = cache(lambda: held.enter_context(connect(ray_address, workers)))
            job = replace(job, cluster=cluster)  # A corpus that is up to date needs no cluster.
        return build(job, prefix, engine=engine, overwrite=overwrite, append=append)


def _check_for_ray(job: Job, prefix: str, append: bool) -> None:
    for source, stamped in zip(job.inputs, job.call.inputs, strict=True):
        if stamped.stamp is None or not isinstance(source, FileInput):
            raise ConfigError(
                f"Ray's workers cannot read the input {source.name}, which only this process has. "
                "Write it to a file that they see, or leave out --ray-address."
            )
    if remote.is_url(prefix) and not prefix.startswith("s3://"):
        raise ConfigError(f"Ray cannot write to {prefix}. Give a shared path or an s3:// URL.")
    if append:
        raise ConfigError(
            "--append-to-corpus does not run on Ray. Leave out --ray-address, or build under "
            "another prefix and use `tokenmill merge`."
        )


def _check_paths(sources: list[Input], prefix: str, recipe: Recipe) -> None:
    names = "|".join(re.escape(remote.absolute(path)) for path in recipe.corpus_paths(prefix))
    own = re.compile(f"({names})(-[0-9]+)?[.](bin|idx|json|origins|mask|tokenizer/.*)")
    for source in sources:
        if own.fullmatch(source.path):
            raise ConfigError(
                f"The input {source.name} is a file of the corpus that this call writes. "
                "Put the output outside the input folder, or name the inputs with a glob."
            )
        if text_problem(source.path):
            raise ConfigError(
                f"The path {source.path} is not UTF-8, so origins cannot record it. Rename it."
            )
