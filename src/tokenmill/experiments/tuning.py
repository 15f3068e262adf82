"""The built-in experiments that start from a given model, and Lingvo's translation."""

from __future__ import annotations

from typing import Any

from tokenmill.experiments.registry import experiment
from tokenmill.models.hf import HFConfig, LoRAConfig
from tokenmill.models.layers import Dense, Dropout
from tokenmill.models.sequence_layers import AttentionLayer, Embedding, LSTMLayer, Softmax
from tokenmill.models.translator import TranslatorConfig
from tokenmill.tasks.cloze import ClozeData, ClozeModel, ClozeTuning
from tokenmill.tasks.corpus_data import ChatData, CorpusData, MaskedData, SpanData
from tokenmill.tasks.transformers_models import TransformersModeling
from tokenmill.tasks.translation import PairData, Translation
from tokenmill.train.settings import TrainConfig

_DATA: dict[str, Any] = {"seq_length": 512, "batch_size": 8}
_OFTEN: dict[str, Any] = {"eval_every": 100, "checkpoint_every": 100}
_CONTINUED = TrainConfig(steps=1000, lr=5e-5, weight_decay=0.01, **_OFTEN)
_TO_ZERO: dict[str, Any] = {"schedule": "linear", "min_lr_ratio": 0.0}


@experiment("lm.hf.Causal")
def hf_causal() -> TransformersModeling:
    """Any causal model of transformers, named by model.init_from."""
    return TransformersModeling(data=CorpusData(**_DATA), model=HFConfig(), train=_CONTINUED)


@experiment("lm.hf.Masked")
def hf_masked() -> TransformersModeling:
    """Any masked model of transformers, such as BERT, on a corpus or on BERT's TFRecords."""
    model = HFConfig(task="masked")
    return TransformersModeling(data=MaskedData(**_DATA), model=model, train=_CONTINUED)


@experiment("lm.hf.Seq2Seq")
def hf_seq2seq() -> TransformersModeling:
    """Any encoder-decoder of transformers, such as T5, on T5's spans or GLM's blanks."""
    model = HFConfig(task="seq2seq")
    return TransformersModeling(data=SpanData(**_DATA), model=model, train=_CONTINUED)


def _chat(model: HFConfig, lr: float) -> TransformersModeling:
    train = TrainConfig(
        epochs=3.0,
        micro_batch_size=1,
        activation_checkpointing=True,
        lr=lr,
        beta2=0.999,
        weight_decay=0.0,
        log_every=1,
        **_OFTEN,
    )
    return TransformersModeling(
        data=ChatData(seq_length=1024, batch_size=4), model=model, train=train
    )


@experiment("tune.chat.Full")
def chat_full() -> TransformersModeling:
    """Trains all weights of model.init_from on a corpus of conversations."""
    return _chat(HFConfig(), 2e-5)


@experiment("tune.chat.LoRA")
def chat_lora() -> TransformersModeling:
    """Trains a LoRA adapter for model.init_from on a corpus of conversations."""
    return _chat(HFConfig(lora=LoRAConfig()), 2e-4)


@experiment("tune.glm.Cloze")
def glm_cloze() -> ClozeTuning:
    """Teaches a GLM to classify a table's rows, by filling a pattern's blank."""
    # The rate suits a model of lm.glm.Tiny's size. GLM's paper has 1e-5 for its own.
    train = TrainConfig(
        epochs=4.0,
        lr=5e-4,
        best_metric="accuracy",
        best_mode="max",
        log_every=50,
        spike_sigmas=None,
        **_OFTEN | _TO_ZERO,
    )
    return ClozeTuning(data=ClozeData(batch_size=32), model=ClozeModel(), train=train)


@experiment("mt.lstm.Tiny")
def lstm_translation() -> Translation:
    """An LSTM encoder and decoder with attention, on parallel text or on frames with their text."""
    width = 256
    embedding = Embedding(name="embedding", width=width), Dropout(name="drop_input", rate=0.1)
    model = TranslatorConfig(
        encoder=(*embedding, LSTMLayer(name="lstm", units=width // 2, bidirectional=True)),
        decoder=(
            *embedding,
            LSTMLayer(name="lstm", units=width),
            AttentionLayer(name="attention", hidden=width // 2),
            Dropout(name="drop_output", rate=0.1),
            Dense(name="output", outputs=width, activation="tanh"),
        ),
        softmax=Softmax(name="softmax", label_smoothing=0.1),
    )
    data = PairData(
        bucket_upper_bound=(12, 16, 20, 26, 36, 64, 128),
        bucket_batch_limit=(96, 72, 56, 48, 32, 24, 8),
    )
    train = TrainConfig(
        epochs=5.0,
        lr=4e-3,
        decay_ratio=0.6,
        beta2=0.98,
        weight_decay=0.01,
        log_every=50,
        eval_every=500,
        checkpoint_every=500,
        spike_sigmas=None,  # The loss varies with the bucket.
        **_TO_ZERO,
    )
    return Translation(data=data, model=model, train=train)
