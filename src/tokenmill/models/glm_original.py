"""The checkpoints of the original GLM: one torch file for each tensor-parallel rank."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenmill.core.config import from_data
from tokenmill.core.errors import ConfigError, DataError
from tokenmill.core.files import storage_errors
from tokenmill.models.foreign_files import only_tensors, read_torch_file
from tokenmill.models.glm import GLMConfig
from tokenmill.models.glm_names import from_glm_names
from tokenmill.models.transformer import TransformerConfig
from tokenmill.models.xl import XLConfig

_RANKS = "mp_rank_[0-9][0-9]_model_states.pt"
_LATEST = ("latest_checkpointed_iteration.txt", "latest")  # The second is DeepSpeed's.
_BY_ROWS = re.compile(r"^word_embeddings\.|\.dense_h_to_4h\.|\.relative\.|\.r_[wr]_bias$")
_BY_COLUMNS = re.compile(r"\.(attention\.dense|dense_4h_to_h)\.weight$")


def rank_files(path: Path) -> list[Path]:
    """The files of a run's newest iteration, of one iteration, or of the iteration of one file."""
    if path.is_file():
        if not path.match(_RANKS):
            return [path]
        path = path.parent
    for marker in (path / name for name in _LATEST):
        if marker.is_file():
            with storage_errors(marker):
                path = path / marker.read_text(errors="replace").strip()
            if not any(path.glob(_RANKS)):
                raise DataError(f"{marker} names {path}, which holds no checkpoint. Name one.")
            break
    files = sorted(path.glob(_RANKS))
    for rank in range(len(files)):
        if (expected := path / f"mp_rank_{rank:02d}_model_states.pt") not in files:
            raise DataError(f"{expected} is missing. Copy the files of all ranks.")
    return files


def read_original(
    files: list[Path], heads: int | None
) -> tuple[TransformerConfig, dict[str, Tensor]]:
    """The config that the shapes and the saved flags imply, and a state dict for it."""
    merged, flags = _read_ranks(files)
    tensors = from_glm_names(merged)

    def shape(name: str) -> torch.Size:
        if name not in tensors or tensors[name].ndim != 2:
            raise DataError(f"{files[0]} holds no matrix for {name}. Give a GLM's checkpoint.")
        return tensors[name].shape

    vocab_size, hidden = shape("tokens.weight")
    layers = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    fields: dict[str, Any] = {"vocab_size": vocab_size, "hidden": hidden, "layers": layers}
    fields["inner"] = shape("blocks.0.feed_forward.input.weight")[0]
    fields["dropout"] = flags.get("hidden_dropout", 0.1)
    known = flags.get("num_attention_heads")
    if relative := "content_bias" in tensors:
        known = shape("content_bias")[0]
        # No tensor shows these lengths. 512 is the original's default.
        fields["max_positions"] = flags.get("max_position_embeddings", 512)
        fields |= {"window": flags.get("seq_length"), "mem_length": flags.get("mem_length")}
    else:
        fields["block_positions"] = blocks = "block_positions.weight" in tensors
        fields["max_positions"] = shape("positions.weight")[0] - blocks
    if known is None and heads is None:
        raise ConfigError(
            f"{files[0]} does not record its number of attention heads. Give it as heads=N, or run "
            "`tokenmill export` with --heads N and use that folder. The published models have "
            f"hidden / 64, which would be {max(hidden // 64, 1)}."
        )
    if None not in (known, heads) and known != heads:
        raise ConfigError(f"{files[0]} has {known} attention heads, not {heads}. Leave heads out.")
    config = from_data(XLConfig if relative else GLMConfig, fields | {"heads": known or heads})
    return config.resolved(vocab_size=vocab_size, seq_length=config.max_positions), tensors


def _read_ranks(files: list[Path]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The whole model's tensors, under the original's names, and the flags saved with them."""
    ranks, flags = [], {}
    for file in files:
        content = read_torch_file(file)
        if isinstance(content, dict) and "module" in content:
            saved = content.get("args")
            saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
            flags = saved if isinstance(saved, dict) else {}
            content = content["module"]
        ranks.append(only_tensors(content, file))
        shapes = [{name: x.shape for name, x in rank.items()} for rank in (ranks[0], ranks[-1])]
        if shapes[0] != shapes[1]:
            raise DataError(f"{file} has other tensors than {files[0].name}. Copy them again.")
    merged = {name: _merged(name, [r.pop(name) for r in ranks], files) for name in list(ranks[0])}
    for name, tensor in merged.items():
        if name.endswith("attention.dense.weight") and len(set(tensor.shape)) > 1:
            raise DataError(
                f"{files[0].parent} holds only a part of a tensor-parallel model: {name} is "
                f"{list(tensor.shape)}. Copy the files of all ranks, under their own names."
            )
    return merged, flags


def _merged(name: str, parts: list[Tensor], files: list[Path]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if ".query_key_value." in name:
        thirds = zip(*(part.chunk(3) for part in parts), strict=True)
        return torch.cat([piece for third in thirds for piece in third])
    if _BY_ROWS.search(name):
        return torch.cat(parts)
    if _BY_COLUMNS.search(name):
        return torch.cat(parts, 1)
    for file, part in zip(files, parts, strict=True):
        # Copies drift by a rounding in half precision; those of another run differ by far more.
        if not torch.allclose(part.float(), parts[0].float(), rtol=0.02, atol=0.02):
            raise DataError(
                f"{file} and {files[0].name} differ in {name}, which all ranks share. "
                "Use the files of one iteration."
            )
    return parts[0]
