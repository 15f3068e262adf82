"""`preprocess`: checks a call, and makes a job of it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import cache
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, cast

from tokenmill.core import remote
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.core.keys import digest
from tokenmill.core.options import several, signature_with
from tokenmill.jobs.connection import connect
from tokenmill.jobs.passes import check_for_ray
from tokenmill.jobs.threads import thread_count
from tokenmill.prepare.build import Built, build
from tokenmill.prepare.calls import Call
from tokenmill.prepare.destination import earlier_options
from tokenmill.prepare.options import BuildOptions
from tokenmill.prepare.recipe import Recipe
from tokenmill.prepare.selection import Selector
from tokenmill.prepare.staging import BuildJob
from tokenmill.readers.inputs import find_inputs
from tokenmill.readers.records import Input, fold
from tokenmill.readers.tally import Tally
from tokenmill.tokenizers.base import Tokenizer, text_problem
from tokenmill.tokenizers.engines import REFERENCE
from tokenmill.tokenizers.huggingface import HuggingFaceTokenizer
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.tokenizers.vocab_files import with_special_tokens

if TYPE_CHECKING:
    from tokenmill.curation.curation import Curation

_Options = ParamSpec("_Options")


class _Preprocess(Protocol[_Options]):
    def __call__(
        self,
        inputs: StrPath | Iterable[Any],
        output_prefix: StrPath,
        tokenizer: StrPath | Tokenizer,
        *args: _Options.args,
        **options: _Options.kwargs,
    ) -> Built: ...


def _takes(options: Callable[_Options, object]) -> Callable[[Any], _Preprocess[_Options]]:
    """Show `help` and type checkers the fields of `options` in the place of `**given`."""

    def declare(function: Any) -> _Preprocess[_Options]:
        function.__signature__ = signature_with(function, options)
        return cast("_Preprocess[_Options]", function)

    return declare


@_takes(BuildOptions)
def preprocess(
    inputs: StrPath | Iterable[Any],
    output_prefix: StrPath,
    tokenizer: StrPath | Tokenizer,
    **given: Any,
) -> Built:
    """Tokenize `inputs` into the corpus `{output_prefix}_{key}_document` for each key. The keyword
    arguments are the flags of `tokenmill preprocess`. The result has `corpora`, a `Corpus` for each
    key, `engine`, the name of the one that ran, or None if they were up to date, and `summary`,
    sentences on how the files were read and what was left out.

    The same call again continues an interrupted build.
    """
    options, curation = BuildOptions(**given), None
    if options.curated is not None:
        options, curation = _under(options)
    recipe = Recipe.of(options)
    engine, workers, address = options.engine, options.workers, options.ray_address
    if engine not in ("auto", REFERENCE):
        raise ConfigError(f"engine is {engine!r}. Give auto or reference.")
    if workers is not None:
        require_whole(1, workers=workers)
    loaded = _with_tokens(load_tokenizer(tokenizer), options.add_tokens or ())
    recipe = _dated(recipe, loaded, os.fspath(output_prefix), options)
    # Refuses what the tokenizer or the installation lacks, before anything is read or written.
    select = Selector(recipe, loaded)
    select.layout.warn()
    tally = Tally()
    sources = find_inputs(inputs, recipe.reading, tally)
    if curation:
        from tokenmill.curation.applying import curated_inputs

        sources = curated_inputs(curation, sources, tally)
    _check_paths(sources, os.fspath(output_prefix), recipe)
    job = BuildJob(
        inputs=sources,
        tally=tally,
        select=select,
        recipe=recipe,
        tokenizer=loaded,
        call=Call.of(sources, recipe, loaded),
        workers=thread_count(workers),
        progress=options.progress,
    )
    prefix = os.fspath(output_prefix)
    with ExitStack() as held:
        if address is not None:
            check_for_ray(sources, prefix)
            if options.append:
                raise ConfigError(
                    "--append-to-corpus does not run on Ray. Leave out --ray-address, or build "
                    "under another prefix and use `tokenmill merge`."
                )
            cluster = cache(lambda: held.enter_context(connect(address, workers)))
            job = replace(job, cluster=cluster)  # A corpus that is up to date needs no cluster.
        built = build(
            job, prefix, engine=engine, overwrite=options.overwrite, append=options.append
        )
    if curation:
        kept, total = curation.counts["kept"], sum(curation.counts.values())
        line = f"The curation {curation.path} keeps {kept:,} of its {total:,} documents."
        return replace(built, summary=(line, *built.summary))
    return built


def _with_tokens(tokenizer: Tokenizer, given: str | Iterable[str]) -> Tokenizer:
    if not (tokens := [given] if isinstance(given, str) else list(given)):
        return tokenizer
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise ConfigError("--add-tokens needs a tokenizer with a tokenizer.json. Use one.")
    if not all(isinstance(each, str) and each.strip() for each in tokens):
        raise ConfigError("One of --add-tokens is empty or not text. Leave it out.")
    return with_special_tokens(tokenizer, tokens)


def _dated(recipe: Recipe, tokenizer: Tokenizer, prefix: str, options: BuildOptions) -> Recipe:
    """A template that asks for today gets the day on which the build, or its corpus, began."""
    sources = recipe.chat_templates(tokenizer).values() if recipe.chat else ()
    if recipe.chat_date or not any("strftime_now" in source for source in sources):
        return recipe
    earlier = None if options.overwrite else earlier_options(prefix, recipe.corpus_paths(prefix)[0])
    day = earlier.get("chat_date") if earlier and earlier.get("chat") else date.today().isoformat()
    return replace(recipe, chat_date=day)


def _under(options: BuildOptions) -> tuple[BuildOptions, Curation]:
    """The options as the curation settles them. A build records its content, and not its path."""
    from tokenmill.curation.applying import curated_reading
    from tokenmill.curation.curation import Curation

    given = options.curated
    curation = given if isinstance(given, Curation) else Curation(given)
    manifest, settled = curation._manifest, curated_reading(curation, options)
    if not curation.counts["kept"]:
        raise DataError(f"The curation {curation.path} kept no document. Loosen its rules.")
    if not (options.json_keys or options.chat or options.preset):
        settled["json_keys"] = manifest.scan.call.options["json_keys"]
    key = manifest.scan.call.options["json_keys"]
    for name in several(options.json_keys):
        if name != key and fold(str(name)) == fold(key):
            raise ConfigError(f"The curation {curation.path} spells the key {key!r}. Do so too.")
    identity = digest(manifest.verdicts, manifest.scan.call.options["set"])
    return replace(options, curated=identity, **settled), curation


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
