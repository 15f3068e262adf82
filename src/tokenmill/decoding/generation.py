"""From prompts to text: a model continues them, or fills their blanks."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.decoding.beams import BeamSearch
from tokenmill.decoding.continuation import (
    Context,
    Decoder,
    joined_text,
    require_known,
    without_end,
)
from tokenmill.decoding.conventions import Conventions, conventions_of, source_frame, tokenizer_of
from tokenmill.decoding.filling import Filler, unmasked
from tokenmill.decoding.sampling import Sampling, seeded_generator
from tokenmill.decoding.translating import SEARCH, translate
from tokenmill.models.base import LanguageModel
from tokenmill.models.devices import DTYPES, describe, find_device, has_bf16
from tokenmill.models.hf import HFModel
from tokenmill.models.lstm import LSTM
from tokenmill.models.pretrained import Pretrained, find_pretrained
from tokenmill.models.translator import TranslatorConfig
from tokenmill.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)
_PROMPTS_AT_ONCE = 16


def generate(
    name_or_folder: StrPath,
    prompt: str | Sequence[str],
    *,
    max_new_tokens: int = 100,
    temperature: float = Sampling.temperature,
    top_k: int | None = Sampling.top_k,
    top_p: float | None = None,
    beams: int | BeamSearch | None = None,
    seed: int = 0,
    tokenizer: StrPath | Tokenizer | None = None,
    device: str = "auto",
) -> Any:
    """`prompt` and its continuation, by any model that `load_model` takes; from a GLM, `prompt`
    with its blanks filled, as from a masked model; from an encoder-decoder, its output.
    A list of prompts gives a list of texts.

    Tokens are drawn from the `top_k` likeliest, and of those from the fewest whose probability
    exceeds `top_p`; `temperature=0` takes the likeliest. `beams` searches instead. `tokenizer` is
    needed only if none is stored with the model. `device` is as for `train.device`; an accelerator
    computes in bf16 if it has that.
    """
    method = _method(beams, temperature=temperature, top_k=top_k, top_p=top_p)
    require_whole(1, max_new_tokens=max_new_tokens)
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    where, found = find_device(str(device), "device"), find_pretrained(name_or_folder)
    texts = _decode(found, prompts, method, max_new_tokens, seed, tokenizer, where)
    return texts[0] if isinstance(prompt, str) else texts


def decode_checkpoint(
    run_dir: StrPath,
    checkpoint_folder: StrPath,
    prompts: Sequence[str],
    *,
    max_new_tokens: int = 100,
    beams: int | BeamSearch | None = None,
    seed: int = 0,
    tokenizer: StrPath | Tokenizer | None = None,
    device: str = "auto",
    **sampling: Any,
) -> list[str]:
    """What `generate` gives for each prompt, from one checkpoint of a run, wherever it lies."""
    require_whole(1, max_new_tokens=max_new_tokens)
    found = Pretrained(Path(checkpoint_folder), "tokenmill", Path(run_dir))
    method, where = _method(beams, **sampling), find_device(device, "device")
    return _decode(found, prompts, method, max_new_tokens, seed, tokenizer, where)


def _method(beams: int | BeamSearch | None, **options: Any) -> Sampling | BeamSearch:
    sampling = Sampling(**options)
    if beams is None:
        return sampling
    if sampling != Sampling():
        raise ConfigError("beams draw nothing at random. Leave out temperature, top_k and top_p.")
    if isinstance(beams, BeamSearch):
        return beams
    require_whole(1, beams=beams)
    return BeamSearch(num_hyps_per_beam=beams)


def _decode(
    found: Pretrained,
    prompts: Sequence[str],
    method: Sampling | BeamSearch,
    limit: int,
    seed: int,
    given: StrPath | Tokenizer | None,
    device: torch.device,
) -> list[str]:
    translates = isinstance(found.config(), TranslatorConfig) if found.layout == "tokenmill" else 0
    model: Any = found.model().to(device) if translates else language_model_on(device, found)
    if (tokenizer := tokenizer_of(found, given)) is None:
        raise DataError(
            f"{found.run or found.path} stores no tokenizer. Name one with --tokenizer."
        )
    if translates:
        if model.config.frame_width or (isinstance(method, Sampling) and method != Sampling()):
            cause = "reads frames, and no prompt" if model.config.frame_width else "draws nothing"
            raise ConfigError(f"this model {cause}. Use `tokenmill eval --decode`, or --beams.")
        search = method if isinstance(method, BeamSearch) else SEARCH
        return translate(model, tokenizer, prompts, search, limit)
    task = model.config.task if isinstance(model, HFModel) else None
    if task == "masked":
        return [unmasked(model, tokenizer, prompt) for prompt in prompts]
    conventions = conventions_of(found, model, tokenizer)
    decoder = Decoder(model, tokenizer.vocab_size, method)
    fills = conventions.objective.get("objective") == "BlankInfilling"
    filler = Filler(decoder, tokenizer, conventions.objective) if fills and not task else None
    results, at_once = [], _PROMPTS_AT_ONCE if model.pads_prompts else 1
    for start in range(0, len(prompts), at_once):
        batch = prompts[start : start + at_once]
        generators = [seeded_generator(seed) for _ in batch]
        if filler:
            results += filler.fill(batch, limit, generators)
        elif task == "seq2seq":
            results += [_answered(decoder, tokenizer, conventions, batch[0], limit, generators)]
        else:
            results += _continued(decoder, tokenizer, conventions, batch, limit, generators)
    for number, (_, finished) in enumerate(results, 1):
        if not finished and isinstance(method, BeamSearch):
            _log.warning("text %d is unfinished: no hypothesis ended before the limit.", number)
    return [text for text, _ in results]


def language_model_on(device: torch.device, found: Pretrained) -> LanguageModel:
    if not isinstance(model := replace(found, lenient=True).model(), LanguageModel):
        place = found.run or found.path
        raise ConfigError(f"{place} holds no language model. Give the folder of an lm.* run.")
    if device.type == "cpu":
        return model
    # An LSTM's state drifts in half precision.
    precision = "bf16" if has_bf16(device) and not isinstance(model, LSTM) else "fp32"
    _log.info("Generating on %s, in %s.", describe(device), precision)
    model.tune_attention(device, DTYPES[precision])
    return model.to(DTYPES[precision]).to(device)


def _continued(
    decoder: Decoder,
    tokenizer: Tokenizer,
    conventions: Conventions,
    prompts: Sequence[str],
    limit: int,
    generators: Sequence[torch.Generator],
) -> list[tuple[str, bool]]:
    special, start = tokenizer.special_ids, list(conventions.start_ids)
    ends = list(conventions.end_ids) or [special[role] for role in ("eod",) if role in special]
    encoded, contexts = tokenizer.encode_batch(prompts), []
    for ids in encoded:
        read = ids if ids[: len(start)] == start else start + ids
        read = read or ([special["bos"]] if "bos" in special else ends[:1])
        if not read:
            raise ConfigError(
                "the prompt is empty and the tokenizer has no start token. Give text."
            )
        require_known(read, decoder.model.vocab_size)
        contexts.append(Context(read))
    found = decoder.extend(contexts, ends, limit, generators)
    return [
        (joined_text(tokenizer, prompt, ids, without_end(new)), new.finished)
        for prompt, ids, new in zip(prompts, encoded, found, strict=True)
    ]


def _answered(
    decoder: Decoder,
    tokenizer: Tokenizer,
    conventions: Conventions,
    prompt: str,
    limit: int,
    generators: Sequence[torch.Generator],
) -> tuple[str, bool]:
    before, after, start = source_frame(decoder.model, tokenizer, conventions)
    ids = tokenizer.encode(prompt)
    if tokenizer.special_ids.get("mask") in ids:  # The prompt has its own blanks.
        after = [each for each in after if each != tokenizer.special_ids["mask"]]
    source, most = [*before, *ids, *after], decoder.model.position_limit
    if not source or len(source) > (most or len(source)):
        raise ConfigError(f"the prompt has {len(source)} tokens. Give from 1 to {most or 'any'}.")
    require_known(source, decoder.model.vocab_size)
    ends = conventions.end_ids or [tokenizer.special_ids["eod"]]
    context, limit = Context([*source, start], sep=len(source)), min(limit, most or limit)
    (found,) = decoder.extend([context], ends, limit, generators)
    return tokenizer.decode(without_end(found)).strip(), found.finished
