"""An encoder and a decoder with attention, each a stack of layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tokenmill.core.config import kind, require_counts
from tokenmill.core.errors import ConfigError
from tokenmill.models.base import Model, ModelConfig
from tokenmill.models.initializers import InitConfig
from tokenmill.models.layers import ANY_LENGTH, LayerConfig, Stack
from tokenmill.models.sequence_layers import (
    Attend,
    AttentionLayer,
    Classes,
    Embedding,
    Recurrent,
    Softmax,
    Surroundings,
    through,
)


@kind("translator")
@dataclass(frozen=True, kw_only=True)
class TranslatorConfig(ModelConfig):
    encoder: tuple[LayerConfig, ...]
    decoder: tuple[LayerConfig, ...]
    softmax: Softmax
    init: InitConfig | None = None  # For each layer that sets none.
    tie_embeddings: bool = True  # The softmax has the matrix of the decoder's embedding.
    vocab_size: int | None = None  # Unset: the tokenizer's.
    # Set: the source is frames of so many floats, and a dense layer replaces the embedding.
    frame_width: int | None = None

    def __post_init__(self) -> None:
        require_counts(self, "model", "vocab_size", "frame_width")

    def build(self) -> Translator:
        return Translator(self)


class Translator(Model):
    config: TranslatorConfig

    def __init__(self, config: TranslatorConfig) -> None:
        super().__init__()
        self.config = config
        layers, shape = config.encoder, (ANY_LENGTH, *filter(None, [config.frame_width]))
        if config.frame_width and layers and isinstance(first := layers[0], Embedding):
            layers = (first.for_frames(), *layers[1:])
        encoder = Stack(name="encoder", layers=layers, init=config.init)
        self.encoder, shape = self._filled(encoder, None).build(shape, "encoder")
        decoder = Stack(name="decoder", layers=config.decoder, init=config.init)
        self.decoder, shape = self._filled(decoder, shape[-1]).build((ANY_LENGTH,), "decoder")
        softmax = replace(config.softmax, init=config.softmax.init or config.init)
        head, _ = self._filled(softmax, None).build(shape, "softmax")
        assert isinstance(head, Classes)
        self.softmax, parts = head, list(self.decoder.modules())
        if not any(isinstance(part, Attend) for part in parts):
            raise ConfigError("model.decoder never looks at the source. Add an attention layer.")
        if any(isinstance(part, Recurrent) and len(part.directions) > 1 for part in parts):
            raise ConfigError(
                "model.decoder would see what it predicts. Unset bidirectional there."
            )
        if config.tie_embeddings:
            if (table := next(self.decoder.parameters())).shape != head.weight.shape:
                raise ConfigError(
                    f"the decoder's embedding is {list(table.shape)} and the softmax "
                    f"{list(head.weight.shape)}. Make them equal, or unset model.tie_embeddings."
                )
            head.weight = table

    def _filled(self, layer: Any, source_width: int | None) -> Any:
        """With the sizes that only the whole model knows."""
        if isinstance(layer, Stack):
            return replace(layer, layers=tuple(self._filled(x, source_width) for x in layer.layers))
        if isinstance(layer, Embedding):
            return replace(layer, vocab_size=layer.vocab_size or self.config.vocab_size)
        if isinstance(layer, Softmax):
            return replace(layer, classes=layer.classes or self.config.vocab_size)
        if isinstance(layer, AttentionLayer):
            return replace(layer, source_width=layer.source_width or source_width)
        return layer

    def encode(self, source: Tensor, real: Tensor) -> Surroundings:
        """What the decoder starts from. `real` is false where `source` is padding."""
        encoded = through(self.encoder, source, Surroundings(real))
        return Surroundings(source=encoded, source_real=real)

    def decode(self, ids: Tensor, around: Surroundings) -> Tensor:
        """The softmax's input. `around` keeps the state, so a later call goes on from here."""
        return through(self.decoder, ids, around)

    def forward(self, source: Tensor, real: Tensor, ids: Tensor) -> Tensor:
        """The log-probabilities of what follows each of `ids`."""
        return self.softmax(self.decode(ids, self.encode(source, real)))
