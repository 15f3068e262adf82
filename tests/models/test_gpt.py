from dataclasses import replace

import pytest
import torch

from tokenmill.core.errors import DataError, TokenmillError
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.storage import load_weights, read_model, save_model

CONFIG = GPTConfig(layers=2, hidden=16, heads=2, init_std=0.3).resolved(vocab_size=50, seq_length=9)
IDS = torch.arange(18).view(2, 9)


def test_logits_equal_those_of_transformers_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    peer = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=9, n_embd=16, n_layer=2, n_head=2))
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model, theirs = CONFIG.build().eval(), peer.eval().transformer
    copies = [(model.tokens, theirs.wte), (model.positions, theirs.wpe), (model.norm, theirs.ln_f)]
    for block, other in zip(model.blocks, theirs.h, strict=True):
        copies += [(block.attention_norm, other.ln_1), (block.feed_forward_norm, other.ln_2)]
        attention = block.attention
        for ours, fused in [
            ([attention.query, attention.key, attention.value], other.attn.c_attn),
            ([attention.output], other.attn.c_proj),
            ([block.feed_forward.input], other.mlp.c_fc),
            ([block.feed_forward.output], other.mlp.c_proj),
        ]:
            parts = fused.weight.T.chunk(len(ours)), fused.bias.chunk(len(ours))
            for layer, weight, bias in zip(ours, *parts, strict=True):
                layer.load_state_dict({"weight": weight, "bias": bias})
    for ours, other in copies:
        ours.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(IDS), peer(IDS).logits)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([[1, 50]], "id 50"), ([[-1]], "id -1"), ([[0] * 10], "10 positions"), ([1], "rows, length")],
)
def test_input_that_does_not_fit_is_refused(ids, message):
    with pytest.raises(TokenmillError, match=message):
        CONFIG.build()(torch.tensor(ids))


def test_a_saved_model_loads_with_its_config(tmp_path):
    model = CONFIG.build()
    save_model(model, tmp_path)
    loaded = read_model(tmp_path)
    assert loaded.config == CONFIG
    assert torch.equal(loaded(IDS), model(IDS))
    with pytest.raises(DataError, match=r"another shape: blocks\.2"):
        load_weights(replace(CONFIG, layers=3).build(), tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2])
    with pytest.raises(DataError, match=r"model\.safetensors is damaged"):
        read_model(tmp_path)
