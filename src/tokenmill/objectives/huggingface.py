"""Batches as the arguments of transformers' models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenmill.core.errors import ConfigError, import_extra

_IGNORED = -100


def to_huggingface(batch: Mapping[str, Any], *, dense_mask: bool = True) -> dict[str, Any]:
    """Torch tensors for `model(**...)`, whose loss is then the mean over the batch's `loss_mask`.

    A `Causal` or `CausalStreams` batch suits a causal model, a `MaskedLM` batch BERT, and a
    `SpanCorruption` batch T5. The batch is left as it is, and tensors stay on their device.

    Segments are kept apart by a mask of [rows, 1, width, width], which a model obeys or fails on.
    `dense_mask=False` leaves that to `position_ids`, which some models ignore without a word.
    """
    needed = ("input_ids", "targets", "loss_mask", "position_ids")
    if missing := [key for key in needed if not isinstance(batch, Mapping) or key not in batch]:
        raise ConfigError(f"The batch has no {missing[0]}. Give one as a Loader returns it.")
    if "sep" in batch:
        raise ConfigError(
            "transformers has no model for BlankInfilling's batches. "
            "Give them to a GLM from tokenmill.load_model."
        )
    torch = import_extra("torch", "train")
    batch = {key: torch.as_tensor(value) for key, value in batch.items()}
    labels = batch["targets"].masked_fill(batch["loss_mask"] == 0, _IGNORED)
    for key in ("decoder_input_ids", "token_type_ids"):
        if key in batch:
            arguments = {name: batch[name] for name in ("input_ids", "attention_mask", key)}
            if "is_random" in batch:
                arguments["next_sentence_label"] = batch["is_random"]
            return {**arguments, "labels": labels}
    # A causal model shifts `labels`, and so loses the last target; its loss prefers `shift_labels`.
    unshifted = labels.roll(1, dims=1)
    unshifted[:, 0] = _IGNORED
    return {
        "input_ids": batch["input_ids"],
        "position_ids": batch["position_ids"],
        "labels": unshifted,
        "shift_labels": labels,
        **_attention(torch, batch, dense_mask),
    }


def _attention(torch: Any, batch: Mapping[str, Any], dense_mask: bool) -> dict[str, Any]:
    positions, segments = batch["position_ids"], batch.get("segment_ids")
    if segments is None:
        return {"attention_mask": torch.ones_like(positions)}
    if not dense_mask:
        # Without a mask or a cache, transformers isolates wherever the positions start again.
        if not torch.equal(segments.diff() != 0, positions.diff() != 1):
            raise ConfigError(
                "dense_mask=False needs positions that start again exactly at each segment, and "
                "this batch has others. Leave dense_mask out, or use isolate_documents=True."
            )
        return {"use_cache": False}
    seen = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    return {"use_cache": False, "attention_mask": torch.where(seen, 0.0, -torch.inf)}
