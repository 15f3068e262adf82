"""Small models of transformers with random weights, saved as the hub has them."""

import random
from pathlib import Path

import torch
import transformers as tf
from support import tiny_tokenizer

from tokenmill.tokenizers.vocab_files import with_special_tokens

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 32, "max_position_embeddings": 64, "initializer_range": 0.3}
_GROUPED = _SIZES | {"num_key_value_heads": 1, "head_dim": 8}
_STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1}
_BART = {"d_model": 16, "max_position_embeddings": 64, "dropout": 0, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
MODELS = {
    "llama": ("Causal", _GROUPED | {"tie_word_embeddings": True}),
    "gpt2": ("Causal", _SIZES | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)),
    "gemma2": ("Causal", _GROUPED | {"final_logit_softcapping": 3.0, "sliding_window": 8}),
    "granite": ("Causal", _GROUPED | {"logits_scaling": 4.0}),
    "phi": ("Causal", _SIZES),  # Its head has a bias.
    "mixtral": ("Causal", _GROUPED | _EXPERTS),
    "bloom": ("Causal", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "mamba": ("Causal", {"hidden_size": 16, "num_hidden_layers": 1}),
    "bert": ("Masked", _SIZES | _STILL),
    "roberta": ("Masked", _SIZES | _STILL | {"type_vocab_size": 1, "pad_token_id": 1}),
    "t5": ("Seq2Seq", _T5 | {"decoder_start_token_id": 0}),
    "bart": ("Seq2Seq", _BART | {"decoder_start_token_id": 2, "forced_eos_token_id": None}),
}
AUTO = {
    "Causal": tf.AutoModelForCausalLM,
    "Masked": tf.AutoModelForMaskedLM,
    "Seq2Seq": tf.AutoModelForSeq2SeqLM,
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_of(kind):
    more = {
        "Masked": ["[CLS]", "[SEP]", "[MASK]"],
        "Seq2Seq": [f"<extra_id_{n}>" for n in range(9)],
    }
    return with_special_tokens(tiny_tokenizer(), more.get(kind, []))


def saved_model(folder, name, **changes):
    kind, options = MODELS[name]
    tokenizer, folder = tokenizer_of(kind), Path(folder, name)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "vocab_size": tokenizer.vocab_size}
    torch.manual_seed(0)
    model = AUTO[kind].from_config(tf.AutoConfig.for_model(name, **ids | options | changes))
    for weight_name, weight in model.named_parameters():
        if "bias" in weight_name:  # Zeros would hide a bias that is lost.
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def sentences(count=60, seed=0):
    draw = random.Random(seed)
    words = ["the", "mill", "stands", "by", "a", "river.", "its", "wheel", "turns!"]
    return [" ".join(draw.choices(words, k=draw.randint(2, 9))) for _ in range(count)]
