"""Using what a run has trained: loading its model, and continuing text with it."""

from __future__ import annotations

from itertools import islice, takewhile

from tokenmill.core.config import require
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.files import StrPath
from tokenmill.models.base import LanguageModel, Model
from tokenmill.models.storage import read_model
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.train.hardware import best_device
from tokenmill.train.run_folder import RunFolder
from tokenmill.train.sampling import sample_tokens


def load_model(name_or_folder: StrPath) -> Model:
    """The model of a run folder's newest checkpoint, or of one checkpoint; in eval mode, on CPU."""
    run = RunFolder(name_or_folder)
    is_checkpoint = (run.path / "model.json").exists()
    return read_model(run.path if is_checkpoint else run.newest_checkpoint()).eval()


def generate(
    run_dir: StrPath,
    prompt: str,
    *,
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_k: int | None = 40,
    seed: int = 0,
    tokenizer: StrPath | None = None,
) -> str:
    """`prompt` and its continuation by the run's newest model, up to the end of the document.

    Each token is drawn from the `top_k` likeliest; `temperature=0` always takes the likeliest.
    `tokenizer` is needed only if the run's corpus had none.
    """
    require_whole(1, max_new_tokens=max_new_tokens, top_k=1 if top_k is None else top_k)
    require(temperature >= 0, "temperature", temperature, "0 or more")
    run = RunFolder(run_dir)
    model = read_model(run.newest_checkpoint()).eval().to(best_device())
    if not isinstance(model, LanguageModel):
        raise ConfigError(f"{run.path} holds no language model. Give the folder of an lm.* run.")
    if tokenizer is None and not run.tokenizer.exists():
        raise DataError(
            f"{run.path} has no tokenizer, since its corpus had none. Name one with --tokenizer."
        )
    codec = load_tokenizer(run.tokenizer if tokenizer is None else tokenizer)
    record = run.read_record()
    trained_with = record.tokenizer_fingerprint if record else None
    if tokenizer is not None and trained_with not in (None, codec.fingerprint):
        raise ConfigError(f"{run.path} was trained with another tokenizer. Leave out --tokenizer.")
    eod = ((record and record.special_ids) or codec.special_ids).get("eod")
    ids = codec.encode(prompt)
    start = ids or [x for x in (codec.special_ids.get("bos"), eod) if x is not None][:1]
    if not start:
        raise ConfigError("the prompt is empty and the tokenizer has no start token. Give text.")
    if max(start) >= len(model.output_weight):
        raise ConfigError(
            f"the prompt has the id {max(start)}, beyond the model's vocabulary of "
            f"{len(model.output_weight)}. Use the tokenizer that the corpus was built with."
        )
    drawn = sample_tokens(model, start, codec.vocab_size, temperature, top_k, seed)
    new = list(takewhile(lambda token: token != eod, islice(drawn, max_new_tokens)))
    # Decoded together: a token's text can depend on the one before it.
    return codec.decode(ids + new)
