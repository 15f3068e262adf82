"""tokenmill's models as models of lm-evaluation-harness, for its other tasks."""

from __future__ import annotations

from typing import Any

from tokenmill.core.errors import import_extra
from tokenmill.core.files import StrPath
from tokenmill.decoding.generation import generate
from tokenmill.evaluate.model_scores import LoadedScorer
from tokenmill.tokenizers.base import Tokenizer

_NEW_TOKENS = 256  # The harness's default.


def harness_model(
    model: StrPath,
    *,
    tokenizer: StrPath | Tokenizer | None = None,
    device: str = "auto",
    max_length: int | None = None,
) -> Any:
    """Anything that `load_model` takes, as the `model` of `lm_eval.simple_evaluate`."""
    base = import_extra("lm_eval.api.model", "harness").LM
    scorer = LoadedScorer(model, tokenizer, device, max_length)

    class HarnessModel(base):  # type: ignore[valid-type, misc]
        def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
            return scorer.pairs(request.args for request in requests)

        def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
            encoded = scorer.encoder.encode([request.args[0] for request in requests])
            windows = [list(scorer.encoder.windows(ids, "A request")) for ids in encoded]
            answers = iter(scorer.answer([each for own in windows for each in own], "Scoring"))
            return [sum(next(answers)[0] for _ in own) for own in windows]

        def generate_until(self, requests: list[Any]) -> list[str]:
            alike: dict[str, list[int]] = {}
            for number, request in enumerate(requests):
                alike.setdefault(repr(request.args[1]), []).append(number)
            texts = [""] * len(requests)
            for numbers in alike.values():
                prompts = [requests[number].args[0] for number in numbers]
                found = _continuations(
                    model, prompts, requests[numbers[0]].args[1], tokenizer, device
                )
                for number, text in zip(numbers, found, strict=True):
                    texts[number] = text
            return texts

    return HarnessModel()


def _continuations(
    model: StrPath, prompts: list[str], options: dict[str, Any], tokenizer: Any, device: str
) -> list[str]:
    temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0
    texts = generate(
        model,
        prompts,
        max_new_tokens=options.get("max_gen_toks", options.get("max_new_tokens", _NEW_TOKENS)),
        temperature=temperature,
        top_k=options.get("top_k"),
        top_p=options.get("top_p"),
        tokenizer=tokenizer,
        device=device,
    )
    texts = [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]
    until = options.get("until") or []
    for stop in filter(None, [until] if isinstance(until, str) else until):
        texts = [text.partition(stop)[0] for text in texts]
    return texts
