"""What `train --dry-run` says of a run, from shapes alone."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import nn

from tokenmill.core.errors import ConfigError
from tokenmill.core.ranks import Share
from tokenmill.models.base import ModelConfig
from tokenmill.models.devices import DTYPES, choose_precision, find_device
from tokenmill.models.hf import HFModel
from tokenmill.models.parts import Block
from tokenmill.models.transformer import TransformerConfig
from tokenmill.parallel.plans import is_split, split_sizes
from tokenmill.tasks.classification import ImageClassification
from tokenmill.tasks.cloze import ClozeTuning
from tokenmill.tasks.language import LanguageModeling
from tokenmill.tasks.multitask import MultiTask
from tokenmill.tasks.own_task import Task
from tokenmill.tasks.record_task import RecordTask
from tokenmill.tasks.transformers_models import TransformersModeling
from tokenmill.tasks.translation import Translation
from tokenmill.tokenizers.loading import load_tokenizer
from tokenmill.train.driver import refuse_conflicts
from tokenmill.train.experiment import Experiment
from tokenmill.train.optimizer import trained_weights, update_rules
from tokenmill.train.settings import TrainConfig

_SLOTS = {
    "adamw": 2,
    "adam": 2,
    "sgd": 1,
    "adafactor": 0,
    "muon": 1,
}  # Values kept for each weight.


def describe(experiment: Experiment, ranks: int) -> list[str]:
    if isinstance(experiment, MultiTask):
        experiment.refuse_split_weights(ranks)
        lines = ["Each task by itself, as if it took every step and shared no weight."]
        for name, task in experiment.inherited().items():
            lines += [f"Task {name}:", *(f"  {line}" for line in describe(task, ranks))]
        return lines
    reads_records = isinstance(experiment, TransformersModeling) and experiment.reads_records
    if isinstance(experiment, LanguageModeling) and not reads_records:
        return _describe_language_run(experiment, ranks)
    model: ModelConfig
    if isinstance(experiment, ClozeTuning):
        model = experiment.pretrained()[0]
    elif isinstance(experiment, Translation):
        given = experiment.data.tokenizer
        size = load_tokenizer(given).vocab_size if given else experiment.data.vocab_size
        model = replace(experiment.model, vocab_size=max(experiment.model.vocab_size or 0, size))
    elif isinstance(experiment, TransformersModeling):
        model = experiment.with_architecture()
    elif isinstance(experiment, ImageClassification | Task | RecordTask):
        model = experiment.model
    else:
        raise ConfigError(f"a dry run knows no {type(experiment).__name__}. Leave out --dry-run.")
    train, lines = experiment.train, _describe_model(experiment, model, ranks)
    return [*lines, f"Steps: {train.steps:,}" if train.steps else f"Epochs: {train.epochs:g}"]


def _describe_language_run(experiment: LanguageModeling, ranks: int) -> list[str]:
    config, sets = experiment.resolved()
    data, steps = config.data, config.train.last_step
    replicas = max(ranks // config.parallel.tensor, 1)
    rows = data.batch_size // replicas
    tokens = data.seq_length * min(config.train.micro_batch_size or rows, rows)
    lines = _describe_model(config, config.model, ranks, tokens)
    for size in data.batch_sizes():
        Share(0, replicas).require_even(size)
    sets.batches(0, Share(0, 1))
    step = data.batch_size * data.seq_length
    return [
        *lines,
        f"Tokens: {steps * step:,}, in {steps:,} steps of {data.batch_size:,} rows of "
        f"{data.seq_length:,}",
        "Sources:",
        *sets.describe_sources(steps),
    ]


def _describe_model(
    experiment: Experiment, config: ModelConfig, ranks: int, tokens: int | None = None
) -> list[str]:
    """`tokens` are those of one pass on one rank, if that is known."""
    try:
        with torch.device("meta"):
            model = config.build()
    except (RuntimeError, NotImplementedError) as error:
        raise ConfigError(
            f"{type(config).__name__}.build needs real tensors ({error}), so a dry run cannot "
            "size it. Leave out --dry-run."
        ) from error
    refuse_conflicts(experiment, ranks)
    parallel, train = experiment.parallel, experiment.train
    parallel.require_divides({"the number of ranks": ranks} | split_sizes(model))
    replicas = ranks // parallel.tensor
    sharers = parallel.sharers(replicas) if parallel.shard else 1
    weights = dict(model.named_parameters())
    trained = trained_weights(weights, train)
    rules = update_rules(model, trained, train)
    split = {
        name: math.ceil(weight.numel() / (parallel.tensor if is_split(model, name) else 1))
        for name, weight in weights.items()
    }
    own = {name: 4 * math.ceil(count / sharers) for name, count in split.items()}
    gradients = sum(own[name] for name in trained)
    precision = _precision(train)
    width = DTYPES[precision].itemsize
    keeps_narrow = width < 4 and sharers == 1 and not train.activation_checkpointing
    parts = {
        "weights": sum(own.values()),
        "gradients": gradients,
        "optimizer": sum(own[name] * _SLOTS[x.optimizer] for name, x in rules.items()),
        "moving averages": sum(own.values()) if experiment.theta.ema_decay else 0,
        "DDP's buckets": gradients if ranks > 1 and not parallel.splits_weights else 0,
        f"{precision} copies": sum(own.values()) // 2 if keeps_narrow else 0,
        "gathered weights": _gathered(model, split, width) if sharers > 1 else 0,
    }
    if tokens and isinstance(config, TransformerConfig):
        parts["activations, roughly"] = tokens * _activations(experiment, config, width)
    total, count = (sum(x.numel() for x in each.values()) for each in (weights, trained))
    layout = f"{replicas:,} {'sharded' if parallel.shard else 'data-parallel'}"
    layout += f" in groups of {sharers:,}" if 1 < sharers < replicas else ""
    layout += f" by {parallel.tensor} tensor-parallel" if parallel.tensor > 1 else ""
    return [
        f"Parameters: {total:,}" + (f", of which {count:,} are trained" if count < total else ""),
        f"Memory for each rank: {_size(sum(parts.values()))}"
        + (f", on {ranks:,} ranks ({layout})" if ranks > 1 else ", in one process")
        + f", in {precision}",
        *(f"  {name}: {_size(size)}" for name, size in parts.items() if size),
    ]


def _precision(train: TrainConfig) -> str:
    """A dry run may be on a login node, which lacks the accelerator that `train.device` names."""
    if train.precision != "auto":
        return train.precision
    if train.device in ("auto", "cpu"):
        return choose_precision("auto", find_device(train.device))
    return "bf16"


def _gathered(model: nn.Module, counts: dict[str, int], width: int) -> int:
    """Two blocks and one's gradient, and all other weights with theirs."""
    foreign = model.blocks() if isinstance(model, HFModel) else []
    blocks = [
        sum(counts[name] for name, _ in block.named_parameters(prefix))
        for prefix, block in model.named_modules()
        if isinstance(block, Block) or block in foreign
    ]
    return max(blocks, default=0) * (2 * width + 4) + 8 * (sum(counts.values()) - sum(blocks))


def _activations(experiment: Experiment, config: TransformerConfig, width: int) -> int:
    """The bytes that a token keeps for the backward pass, with fused attention."""
    hidden, inner = config.hidden, config.inner or 4 * config.hidden
    block = (8 + 2 * width) * hidden + width * (
        4 * hidden + 3 * inner
    ) // experiment.parallel.tensor
    if experiment.train.activation_checkpointing:
        return config.layers * 4 * hidden + block
    return config.layers * block


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
