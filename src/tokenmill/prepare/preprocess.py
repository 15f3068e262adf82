"""`preprocess`: checks a call, and makes a job of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from tokenmill.core.errors import ConfigError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.prepare.build import Built, build
from tokenmill.prepare.calls import Call
from tokenmill.prepare.framing import Framing
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.staging import Job, Progress
from tokenmill.prepare.threads import thread_count
from tokenmill.readers.inputs import find_inputs
from tokenmill.tokenizers.base import Tokenizer
from tokenmill.tokenizers.engines import REFERENCE
from tokenmill.tokenizers.loading import load_tokenizer


def preprocess(
    inputs: StrPath | Sequence[StrPath],
    output_prefix: StrPath,
    tokenizer: StrPath | Tokenizer,
    *,
    json_keys: str | Sequence[str] = ("text",),
    prepend_bos: bool = False,
    append_eod: bool = False,
    eod_token: str | None = None,
    apply_template: bool = False,
    literal_special_tokens: bool = False,
    on_bad_record: str = "fail",
    workers: int | None = None,
    engine: str = "auto",
    shard_tokens: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    progress: Callable[[Progress], None] | None = None,
) -> Built:
    """Tokenize `inputs` into the corpus `{output_prefix}_{key}_document` for each key.

    The arguments are the flags of `tokenmill preprocess`. The same call again continues an
    interrupted build, and finds a finished one up to date.
    """
    recipe = Recipe(
        json_keys=(json_keys,) if isinstance(json_keys, str) else tuple(json_keys),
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
    sources, loaded = find_inputs(inputs), load_tokenizer(tokenizer)
    Framing.of(recipe, loaded)  # Refuses a missing special token before anything is written.
    job = Job(
        inputs=sources,
        keys=recipe.json_keys,
        optional_keys=(),
        recipe=recipe,
        tokenizer=loaded,
        call=Call.of(sources, recipe, loaded),
        workers=thread_count(workers),
        progress=progress,
    )
    return build(job, os.fspath(output_prefix), engine=engine, overwrite=overwrite, append=append)
