"""Any language model of transformers, behind the interface of our own. No architecture is here.

What a model allows is found by trying it on a few tokens: whether its head is a plain matrix, and
whether it keeps packed documents apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenmill.core.config import kind, require, require_counts
from tokenmill.core.errors import ConfigError, DataError, import_extra
from tokenmill.models.base import LanguageModel, LanguageModelConfig, refuse_prefix
from tokenmill.models.foreign_files import download
from tokenmill.models.hf_files import (
    ModelKind,
    drawn_model,
    library,
    loaded_model,
    quietly,
    weights_hash,
)
from tokenmill.models.memory import Memory

_BY_DOCUMENT = "sdpa_by_document"
_BIAS_COLUMNS = 8  # A head's bias joins its matrix. Tensor cores need widths in eights.


@dataclass(frozen=True, kw_only=True)
class LoRAConfig:
    """The `model.lora.*` keys."""

    rank: int = 16
    alpha: float = 32.0  # The update is scaled by alpha / rank.
    dropout: float = 0.0
    modules: str = "all-linear"  # Or names such as "q_proj v_proj".
    embeddings: bool | None = None  # Also train those and the head. Unset: if tokens are new.

    def __post_init__(self) -> None:
        require_counts(self, "model.lora", "rank")
        require(self.alpha > 0, "model.lora.alpha", self.alpha, "a number above 0")
        wanted = "at least 0 and less than 1"
        require(0 <= self.dropout < 1, "model.lora.dropout", self.dropout, wanted)


@kind("hf")
@dataclass(frozen=True, kw_only=True)
class HFConfig(LanguageModelConfig):
    task: ModelKind = "causal"
    from_scratch: bool = False  # Take only the config of `init_from`, and draw the weights.
    lora: LoRAConfig | None = None
    # These follow from `init_from`.
    architecture: str | None = None  # Its config.json.
    decoding: str | None = None  # Its generation_config.json, for an export.
    decoder_start_id: int | None = None
    base: str | None = None  # Under LoRA, the folder or hub name that has the frozen weights,
    base_revision: str | None = None  # the hub's commit of them,
    base_hash: str | None = None  # and their hash.

    def build(self) -> HFModel:
        if self.architecture is None:
            raise ConfigError("model.init_from is not set. Name a transformers model or a folder.")
        if self.lora is None or torch.get_default_device().type == "meta":
            return HFModel(self, drawn_model(self.task, self.architecture))
        return HFModel(self, loaded_model(self.task, self.architecture, self._base(), whole=True))

    def _base(self) -> Path:
        if self.base_revision:
            folder = download(str(self.base), weights=True, revision=self.base_revision)
        else:  # In a project that was moved, the path as it was given may still lead there.
            folders = (Path(each).expanduser() for each in (self.base, self.init_from) if each)
            if not (found := [each for each in folders if each.is_dir()]):
                raise DataError(f"this LoRA model's base, {self.base}, is gone. Put it back.")
            folder = found[0]
        if weights_hash(folder) != self.base_hash:
            raise DataError(
                f"{self.base} no longer has the weights that this adapter was trained on. Put "
                "those back."
            )
        return folder


class _Cache(Memory):
    """The ids so far, and transformers' own cache of them, if the model gives one."""

    def __init__(self) -> None:
        super().__init__(None, cache=True)
        self.past: Any = None
        self.encoded: Any = None  # The encoder's output, if the model has one.

    def reset(self) -> None:
        super().reset()
        self.past = self.encoded = None

    def reorder(self, rows: Tensor) -> None:
        super().reorder(rows)
        if self.encoded is not None:
            self.encoded.last_hidden_state = self.encoded.last_hidden_state[rows]
        if self.past is not None:
            self.past.reorder_cache(rows)


class HFModel(LanguageModel):
    """`inner` is transformers' model. One with an encoder reads the first `sep` tokens of a row as
    its source. A cache takes no padding, so prompts are decoded one by one.
    """

    config: HFConfig
    pads_prompts = False

    def __init__(self, config: HFConfig, inner: Any) -> None:
        super().__init__()
        self.config, self.inner = config, inner
        if config.vocab_size not in (None, len(inner.get_input_embeddings().weight)):
            with quietly():
                inner.resize_token_embeddings(config.vocab_size, mean_resizing=not self._is_meta)
        if config.decoder_start_id is not None:
            inner.config.decoder_start_token_id = config.decoder_start_id
        self._takes = set(inspect.signature(inner.forward).parameters)
        self._adapted = [] if config.lora is None else [_with_lora(inner, config.lora)]
        self._scale = 1.0
        self._apart: Literal["positions", "mask"] | None = None
        self.side_loss: Tensor | None = None  # Of the last pass: a router's, already weighted.
        own = {name for name, x in self.named_parameters() if x.requires_grad or not config.lora}
        buffers = {name for name, _ in self.named_buffers() if not config.lora}
        self._stored = own | buffers
        self._try_out()

    @property
    def _is_meta(self) -> bool:
        return bool(self.inner.device.type == "meta")

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """Tied weights once, and under LoRA only those that are trained."""
        state, prefix = super().state_dict(*args, **options), options.get("prefix", "")
        for name in [x for x in state if x.startswith(prefix)]:
            if name.removeprefix(prefix) not in self._stored:
                del state[name]
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if strict and (odd := sorted(state_dict.keys() ^ self.state_dict().keys())):
            raise DataError(f"these weights are another model's: only one of the two has {odd[0]}.")
        result = super().load_state_dict(state_dict, strict=False, assign=assign)
        if not self._adapted:  # A buffer may add to the logits.
            self._try_out()
        return result

    def merged(self) -> Any:
        """transformers' model, with LoRA's update in its weights. This one is then spent."""
        if not self._adapted:
            return self.inner
        return self._adapted[0].merge_and_unload().requires_grad_()

    def save_adapter(self, folder: Path) -> None:
        assert self.config.lora is not None
        settings = self._adapted[0].peft_config["default"]
        settings.base_model_name_or_path, settings.revision = (
            self.config.base,
            self.config.base_revision,
        )
        settings.task_type = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}.get(
            self.config.task
        )
        whole_tables = bool(self.config.lora.embeddings)
        self._adapted[0].save_pretrained(folder, save_embedding_layers=whole_tables)
        (folder / "README.md").unlink(missing_ok=True)  # peft's empty form of a model card.

    # What the model allows.

    @torch.no_grad()
    def _try_out(self) -> None:
        if self._is_meta:
            return
        was_training, self.gives_logits = self.inner.training, True
        self.inner.eval()
        with quietly(), torch.random.fork_rng(devices=[]):
            self._scale = self._scale_of_head() or 0.0
            self.gives_logits = not self._scale
            if self.config.task == "causal":
                self._apart = self._way_apart()
        self.inner.train(was_training)

    def _sample(self, *ids: int) -> Tensor:
        return torch.tensor([ids], device=self.inner.device) % self.vocab_size

    def _scale_of_head(self) -> float | None:
        """What the model multiplies its head's output by, if it does nothing else to it."""
        if type(head := self.inner.get_output_embeddings()) is not nn.Linear:
            return None
        given: list[Tensor] = []

        def replaced(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
            ramp = torch.linspace(1, 200, output.shape[-1], device=output.device)
            given.append(ramp.to(output.dtype).expand_as(output))
            return given[0].clone()

        ids = self._sample(5, 6, 7, 8)
        more = {"decoder_input_ids": ids} if self.config.task == "seq2seq" else {}
        with head.register_forward_hook(replaced):
            logits = self._states(input_ids=ids, **more)[0]
        if len(given) != 1 or logits.shape != given[0].shape:
            return None
        scale = float(logits[0, 0, 0])
        return scale if torch.allclose(logits, given[0] * scale, rtol=1e-6, atol=0) else None

    def _way_apart(self) -> Literal["positions", "mask"] | None:
        text, layers = self.inner.config.get_text_config(), "layer_types"
        alone = self.hidden_states(self._sample(11, 12, 13))
        if not _same(alone[:, :2], self.hidden_states(self._sample(11, 12, 19))[:, :2], 1e-5):
            raise DataError(
                f"in this {text.model_type} model a token sees those after it, so it cannot be "
                "trained to predict them. Use a causal model."
            )
        # Fresh weights may hide that a recurrent layer carries its state on.
        kinds = set(getattr(text, layers, None) or ()) - {"full_attention", "sliding_attention"}
        if getattr(self.inner, "_is_stateful", False) or kinds or "position_ids" not in self._takes:
            return None
        positions, segments = self._sample(0, 1, 2, 0, 1, 2), self._sample(1, 1, 1, 2, 2, 2)
        ways: list[Literal["positions", "mask"]] = ["positions"]
        if not getattr(text, "sliding_window", None):  # Our mask would replace the window.
            ways.append("mask")
        for self._apart in ways:
            try:
                one, other = (
                    self.hidden_states(ids, position_ids=positions, segment_ids=segments)[:, 3:]
                    for ids in (
                        self._sample(5, 6, 7, 11, 12, 13),
                        self._sample(9, 8, 4, 11, 12, 13),
                    )
                )
            except (ValueError, RuntimeError, IndexError):  # It takes no such mask.
                continue
            if _same(one, other, 1e-6) and _same(one, alone, 1e-4):
                return self._apart
        return None

    @property
    def keeps_documents_apart(self) -> bool:
        return self._apart is not None

    # The interface of our own models.

    @property
    def vocab_size(self) -> int:
        return len(self.inner.get_input_embeddings().weight)

    @property
    def output_weight(self) -> Tensor:
        if self.gives_logits:
            return self.inner.get_input_embeddings().weight
        if (head := self.inner.get_output_embeddings()).bias is None:
            return head.weight
        return torch.cat([head.weight, head.bias[:, None].expand(-1, _BIAS_COLUMNS)], 1)

    @property
    def position_limit(self) -> int | None:
        for name, table in self.inner.named_modules():  # RoBERTa's count on from the padding id.
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None):
                return len(table.weight) - table.padding_idx - 1
        return positions_of(self.inner.config)

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, each of which may be sharded or compiled by itself."""
        names, found = self.inner._no_split_modules or (), []
        for stack in (x for x in self.inner.modules() if isinstance(x, nn.ModuleList)):
            found += [each for each in stack if type(each).__name__ in names]
        weights = [id(x) for _, x in self.inner.named_parameters(remove_duplicate=False)]
        shared = {number for number in weights if weights.count(number) > 1}
        return [each for each in found if shared.isdisjoint(map(id, each.parameters()))]

    def compile_layers(self) -> None:
        for block in self.blocks():
            block.compile()

    @property
    def checkpoint_activations(self) -> bool:
        return any(getattr(x, "gradient_checkpointing", False) for x in self.inner.modules())

    @checkpoint_activations.setter
    def checkpoint_activations(self, wanted: bool) -> None:
        inner = self.inner
        if not inner.supports_gradient_checkpointing:
            raise ConfigError(
                f"transformers cannot recompute the layers of a {type(inner).__name__}. Unset "
                "train.activation_checkpointing."
            )
        if wanted:  # Its name changed in the course of version 5.
            enable = getattr(inner, "activation_checkpointing_enable", None)
            (enable or inner.gradient_checkpointing_enable)({"use_reentrant": False})

    def tune_attention(self, device: torch.device, dtype: torch.dtype, **_: Any) -> str:
        for layer in self.inner.modules() if dtype == torch.bfloat16 and self._adapted else ():
            # Autocast would make this copy of each frozen matrix at each pass.
            frozen = getattr(getattr(layer, "base_layer", None), "weight", None)
            if type(frozen) is nn.Parameter and frozen.ndim == 2:
                frozen.data = frozen.data.to(dtype)
                layer.cast_input_dtype_enabled = False
        inner = self.inner
        is_open = inner._supports_attention_backend and inner.config._attn_implementation == "sdpa"
        if device.type == "cpu" and self._apart == "positions" and is_open:
            library().AttentionInterface.register(_BY_DOCUMENT, _attend_by_document)
            library().AttentionMaskInterface.register(_BY_DOCUMENT, _sdpa("AttentionMaskInterface"))
            inner.set_attn_implementation(_BY_DOCUMENT)
        return f"transformers' {inner.config._attn_implementation.replace('_', ' ')} attention"

    def new_memory(self, *, cache: bool = False) -> Memory:
        return _Cache() if cache else Memory(0, cache=False)

    def hidden_states(
        self,
        input_ids: Tensor,
        *,
        position_ids: Tensor | None = None,
        segment_ids: Tensor | None = None,
        sep: Tensor | None = None,
        memory: Memory | None = None,
        segment_starts: Sequence[int] | None = None,
    ) -> Tensor:
        if isinstance(memory, _Cache):
            return self._continued(input_ids, sep, memory)
        if self.config.task == "seq2seq":
            return self._after_sources(input_ids, sep)
        refuse_prefix(sep, f"a {type(self.inner).__name__}")
        if segment_ids is None:
            return self.states_of(input_ids=input_ids)
        if self._apart is None:
            raise ConfigError(
                f"a {type(self.inner).__name__} takes no segment_ids. Leave them out."
            )
        arguments: dict[str, Any] = {"input_ids": input_ids, "position_ids": position_ids}
        if self.inner.config._attn_implementation == _BY_DOCUMENT:
            counts = (row.unique_consecutive(return_counts=True)[1] for row in segment_ids)
            arguments["document_lengths"] = [each.tolist() for each in counts]
        if self._apart == "mask":
            seen = (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).tril()
            arguments["attention_mask"] = torch.where(seen, 0.0, torch.finfo(torch.float16).min)
        return self.states_of(**arguments)

    def states_of(self, **arguments: Any) -> Tensor:
        """`hidden_states`, for the arguments of transformers' model."""
        if "token_type_ids" not in self._takes or not self._has_second_type():
            arguments.pop("token_type_ids", None)
        return self._states(**arguments)[0]

    def _has_second_type(self) -> bool:
        return getattr(self.inner.config, "type_vocab_size", 0) > 1

    def _states(self, **arguments: Any) -> tuple[Tensor, Any]:
        """Also the model's outputs. A plain head computes the logits of one position only."""
        inputs: list[Tensor] = []

        def withhold(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            inputs.append(given[0])
            return given[0][:, :1]

        head = self.inner.get_output_embeddings()
        if "use_cache" in self._takes:
            arguments.setdefault("use_cache", False)
        with ExitStack() as hooks:
            if not self.gives_logits:
                hooks.enter_context(head.register_forward_pre_hook(withhold))
            outputs = self.inner(**arguments, return_dict=True)
        if isinstance(side := getattr(outputs, "aux_loss", None), Tensor):
            self.side_loss = side * self.inner.config.get_text_config().router_aux_loss_coef
        if self.gives_logits:
            return outputs.logits, outputs
        states = inputs[0]
        if head.bias is not None:
            states = functional.pad(states, (0, _BIAS_COLUMNS), value=1 / _BIAS_COLUMNS)
        return states if self._scale == 1 else states * self._scale, outputs

    def _after_sources(self, input_ids: Tensor, sep: Tensor | None) -> Tensor:
        """The states at the source's places mean nothing."""
        if sep is None:
            raise ConfigError("this model has an encoder. Give sep, the length of each source.")
        length, (shortest, longest) = input_ids.shape[1], map(int, sep.aminmax())
        columns, starts = torch.arange(length, device=sep.device), sep[:, None]
        decoded = (starts + columns[: length - shortest]).clamp(max=length - 1)
        states = self.states_of(
            input_ids=input_ids[:, :longest],
            attention_mask=(columns[:longest] < starts).long(),
            decoder_input_ids=input_ids.gather(1, decoded),
        )
        return states.take_along_dim((columns - starts).clamp(min=0)[..., None], 1)

    def _continued(self, input_ids: Tensor, sep: Tensor | None, memory: _Cache) -> Tensor:
        arguments: dict[str, Any] = {"use_cache": True} if "use_cache" in self._takes else {}
        new, key = input_ids, "input_ids"
        if self.config.task == "seq2seq":
            if memory.encoded is None:
                assert sep is not None
                source, new = input_ids.tensor_split([int(sep[0])], 1)
                memory.encoded = self.inner.get_encoder()(input_ids=source)
            arguments["encoder_outputs"], key = memory.encoded, "decoder_input_ids"
        whole = torch.cat([*(memory.layers[0] if memory.layers else ()), new], 1)
        name = "cache" if "cache" in self._takes else "past_key_values"
        arguments |= {key: whole} if memory.past is None else {key: new, name: memory.past}
        states, outputs = self._states(**arguments)
        memory.layers = [(whole,)]
        memory.past = past if hasattr(past := outputs.get(name), "reorder_cache") else None
        return states[:, -new.shape[1] :]


def _sdpa(interface: str) -> Any:
    return getattr(library(), interface)()["sdpa"]


def _attend_by_document(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    document_lengths: list[list[int]] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A CPU's kernel computes every pair of a row, also those that the mask then hides."""
    attend = _sdpa("AttentionInterface")
    if mask is None or document_lengths is None or options.get("position_bias") is not None:
        return attend(layer, query, key, value, mask, **options)
    parts, masks = [], mask.expand(len(query), -1, -1, -1)
    for lengths, own, *row in zip(document_lengths, masks, query, key, value, strict=True):
        start = 0
        for document in zip(*(each[None].split(lengths, 2) for each in row), strict=True):
            span = slice(start, start := start + document[0].shape[2])
            parts.append(attend(layer, *document, own[None, :, span, span], **options)[0][0])
    return torch.cat(parts).unflatten(0, (len(query), -1)), None


def positions_of(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def with_lora_resolved(lora: LoRAConfig | None, *, has_new_tokens: bool) -> LoRAConfig | None:
    if lora is None or lora.embeddings is not None:
        return lora
    return replace(lora, embeddings=has_new_tokens)


def _with_lora(inner: Any, lora: LoRAConfig) -> Any:
    """peft's model. It changes `inner` in place."""
    peft = import_extra("peft", "tune")
    names = lora.modules.replace(",", " ").split()
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=names[0] if names == ["all-linear"] else names,
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in inner.modules()),
    )
    # An update merged into a tied table would change the embeddings and the head alike.
    tables = inner.get_input_embeddings(), inner.get_output_embeddings()
    known = {
        name.rpartition(".")[2]
        for name, layer in inner.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D") and layer not in tables
    }
    advice = f"Give some of these: {', '.join(sorted(known))}."
    if names != ["all-linear"] and not (names and known.issuperset(names)):
        raise ConfigError(f"model.lora.modules is {lora.modules!r}. {advice}")
    try:
        adapted = peft.get_peft_model(inner, settings)
    except ValueError as error:
        raise ConfigError(
            f"peft refuses model.lora.modules={lora.modules} ({error}). {advice}"
        ) from None
    for table in tables:
        if lora.embeddings and table is not None:
            table.requires_grad_()
    return adapted


def _same(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return bool((one - other).abs().max() <= tolerance * one.abs().max())
