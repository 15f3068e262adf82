"""The built-in language models. Those named Tiny learn visibly within minutes on two CPU cores."""

from __future__ import annotations

from typing import Any

from tokenmill.core.overrides import override
from tokenmill.experiments.registry import experiment
from tokenmill.models.fast import FastConfig
from tokenmill.models.glm import GLMConfig
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.llama import LlamaConfig
from tokenmill.models.lstm import LSTMConfig
from tokenmill.models.xl import XLConfig
from tokenmill.objectives.infilling.objective import BlankInfilling
from tokenmill.tasks.corpus_data import CorpusData, InfillingData, StreamData, blanks_of
from tokenmill.tasks.language import LanguageModeling
from tokenmill.train.settings import TrainConfig, WeightGroup

_TINY_DATA: dict[str, Any] = {"seq_length": 128, "batch_size": 8}
_TINY_MODEL: dict[str, Any] = {"layers": 2, "hidden": 128, "heads": 4}
_TINY_TRAIN = TrainConfig(steps=500, lr=2e-3, log_every=25, eval_every=100, checkpoint_every=100)


@experiment("lm.gpt.Tiny")
def gpt_tiny() -> LanguageModeling:
    """GPT-2's architecture, small enough for a CPU."""
    data, model = CorpusData(**_TINY_DATA), GPTConfig(**_TINY_MODEL)
    return LanguageModeling(data=data, model=model, train=_TINY_TRAIN)


@experiment("lm.llama.Tiny")
def llama_tiny() -> LanguageModeling:
    """Llama's architecture, small enough for a CPU."""
    data, model = CorpusData(**_TINY_DATA), LlamaConfig(**_TINY_MODEL, tie_embeddings=True)
    return LanguageModeling(data=data, model=model, train=_TINY_TRAIN)


@experiment("lm.xl.Tiny")
def xl_tiny() -> LanguageModeling:
    """Transformer-XL, whose memory runs along each row from step to step."""
    data, model = StreamData(**_TINY_DATA), XLConfig(**_TINY_MODEL)
    return LanguageModeling(data=data, model=model, train=_TINY_TRAIN)


@experiment("lm.lstm.Tiny")
def lstm_tiny() -> LanguageModeling:
    """An LSTM, whose state runs along each row from step to step."""
    data, model = StreamData(**_TINY_DATA), LSTMConfig(layers=1, hidden=128)
    return LanguageModeling(data=data, model=model, train=override(_TINY_TRAIN, {"lr": 5e-3}))


@experiment("lm.glm.Tiny")
def glm_tiny() -> LanguageModeling:
    """GLM, which fills blanks, small enough for a CPU."""
    data, model = InfillingData(**_TINY_DATA), GLMConfig(**_TINY_MODEL)
    # Only a fifth of a row's tokens have loss, so it needs more steps than the others.
    return LanguageModeling(data=data, model=model, train=override(_TINY_TRAIN, {"steps": 2000}))


@experiment("lm.glm.TinyMixed")
def glm_tiny_mixed() -> LanguageModeling:
    """lm.glm.Tiny on the 10B model's mixture of words, sentences and continuations."""
    data = InfillingData(**_TINY_DATA, blanks=blanks_of("10b"))
    return LanguageModeling(data=data, model=glm_tiny().model, train=glm_tiny().train)


@experiment("lm.gpt.Small")
def gpt_small() -> LanguageModeling:
    """GPT-2 small: 124 million parameters, on half a million tokens a step."""
    return LanguageModeling(
        data=CorpusData(seq_length=1024, batch_size=512),
        model=GPTConfig(layers=12, hidden=768, heads=12),
        train=TrainConfig(steps=20_000, micro_batch_size=16, lr=6e-4),
    )


def _fast_recipe(width: int, **settings: Any) -> TrainConfig:
    """The rates were tuned at a width of 128. Those of matrices fall with its root."""
    shrink = (128 / width) ** 0.5
    groups = {
        "embedding": WeightGroup(pattern=r"^tokens\.", lr=0.4),
        "head": WeightGroup(pattern=r"^head\.", lr=round(0.016 * shrink, 5)),
    }
    return TrainConfig(
        optimizer="muon",
        lr=round(0.008 * shrink, 5),
        groups=groups,
        schedule="linear",
        warmup_steps=0,
        decay_ratio=0.6,
        min_lr_ratio=0.0,
        beta1=0.8,
        muon_momentum=0.85,
        weight_decay=0.0,
        **settings,
    )


@experiment("lm.fast.Tiny")
def fast_tiny() -> LanguageModeling:
    """The recipe that reaches a loss soonest, for a CPU. model.layers sets the size."""
    train = _fast_recipe(128, steps=500, log_every=25, eval_every=100, checkpoint_every=100)
    return LanguageModeling(data=CorpusData(**_TINY_DATA), model=FastConfig(layers=2), train=train)


@experiment("lm.fast.Small")
def fast_small() -> LanguageModeling:
    """That recipe at the depth and width of GPT-2 small, on half a million tokens a step."""
    return LanguageModeling(
        data=CorpusData(seq_length=1024, batch_size=512),
        model=FastConfig(layers=12),
        train=_fast_recipe(768, steps=5000, micro_batch_size=16),
    )


# The name, the preset of blanks, and layers, hidden, heads, positions; then the peak rate, its
# schedule, the steps and the floor of its decay, and the warm-up's share; then AdamW's beta2,
# epsilon and weight decay.
_BASE, _LARGE, _10B = (12, 768, 12, 512), (24, 1024, 16, 512), (48, 4096, 64, 1024)
_EARLY, _ROBERTA, _LATE = (0.98, 1e-6, 0.1), (0.98, 1e-6, 0.01), (0.95, 1e-8, 0.1)
_PUBLISHED_GLMS = [
    ("Base", "base", _BASE, (4e-4, "cosine", 120_000, 0.05, 0.05), _EARLY),
    ("Large", "large", _LARGE, (2e-4, "cosine", 160_000, 0.05, 0.05), _EARLY),
    ("RobertaLarge", "roberta-large", _LARGE, (4e-4, "linear", 500_000, 0.025, 0.06), _ROBERTA),
    (
        "LargeChinese",
        "large-chinese",
        (*_LARGE[:3], 1024),
        (4e-4, "cosine", 200_000, 0.1, 0.04),
        _ROBERTA,
    ),
    ("10B", "10b", _10B, (1e-4, "cosine", 175_000, 0.1, 0.04), _LATE),
    ("10BChinese", "10b-chinese", _10B, (1e-4, "cosine", 120_000, 0.1, 0.04), _LATE),
    ("10BLonger", "10b-longer", _10B, (3e-5, "linear", 50_000, 0.1, 0.005), _LATE),
    ("10BChineseLonger", "10b-chinese-longer", _10B, (3e-5, "cosine", 20_000, 0.1, 0.025), _LATE),
]


def _register_glm(name: str, preset: str, shape: Any, rate: Any, adam: Any) -> None:
    def published() -> LanguageModeling:
        layers, hidden, heads, positions = shape
        lr, schedule, steps, floor, warmup = rate
        length = BlankInfilling.preset(preset).seq_length
        return LanguageModeling(
            data=InfillingData(seq_length=length, batch_size=1024, blanks=blanks_of(preset)),
            model=GLMConfig(
                layers=layers, hidden=hidden, heads=heads, max_positions=positions, dropout=0.1
            ),
            train=TrainConfig(
                steps=steps,
                micro_batch_size=8,
                lr=lr,
                schedule=schedule,
                decay_steps=steps,
                min_lr_ratio=floor,
                warmup_ratio=warmup,
                **dict(zip(("beta2", "epsilon", "weight_decay"), adam, strict=True)),
                log_every=100,
                checkpoint_every=5000,
                eval_batches=100,
            ),
        )

    published.__doc__ = f"GLM's published {preset} config: {shape[0]} layers of {shape[1]}."
    experiment(f"lm.glm.{name}")(published)


for _row in _PUBLISHED_GLMS:
    _register_glm(*_row)
