"""GLM and Transformer-XL against the outputs of the original GLM."""

import pytest
import torch
from safetensors.torch import load_file
from support import GOLDEN

from tokenmill.core.errors import DataError
from tokenmill.models.glm import GLMConfig
from tokenmill.models.glm_names import from_glm_names
from tokenmill.models.loss import summed_cross_entropy
from tokenmill.models.xl import XLConfig

BLOCK, XL = (load_file(GOLDEN / "glm" / f"model_{name}.safetensors") for name in ("block", "xl"))


def under(prefix, golden):
    return {key.removeprefix(prefix): x for key, x in golden.items() if key.startswith(prefix)}


def loaded(config, golden):
    model = config.build()
    model.load_state_dict(from_glm_names(under("weights/", golden)))
    return model


def glm(**options):
    sizes = {"layers": 2, "hidden": 32, "heads": 4, "vocab_size": 64, "max_positions": 24}
    return loaded(GLMConfig(**sizes, **options), BLOCK)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def checked_loss(model, hidden, batch):
    assert_near(hidden @ model.output_weight.T, batch["logits"])
    mask = batch["loss_mask"]
    loss = summed_cross_entropy(hidden, model.output_weight, batch["targets"], mask) / mask.sum()
    assert_near(loss, batch["loss"])
    return loss


def check_gradients(model, golden):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    expected = from_glm_names(under("grads/", golden))
    assert_near({name: found[name] for name in expected}, expected)
    assert_near(torch.cat([x.flatten() for x in found.values()]).norm(), golden["grad_norm"])


def test_glm_has_the_logits_loss_and_gradients_of_the_original():
    model, layout = glm(), {name: BLOCK[name] for name in ("position_ids", "sep")}
    checked_loss(model, model.hidden_states(BLOCK["tokens"], **layout), BLOCK).backward()
    check_gradients(model, BLOCK)
    assert_near(glm(gelu="erf")(BLOCK["tokens"], **layout), BLOCK["logits_erf"])


@pytest.mark.parametrize("cache", [True, False])
def test_glm_fills_a_blank_from_memory_like_the_original(cache):
    model, prompt = glm(mem_length=24), BLOCK["fill/prompt"]
    memory, place = model.new_memory(cache=cache), prompt.tolist().index(2)
    model(prompt[None], sep=len(prompt), memory=memory)
    for step, expected in enumerate(BLOCK["fill/logits"]):
        token, positions = BLOCK["fill/output"][step], torch.tensor([[[place], [step + 1]]])
        assert_near(model(token.view(1, 1), position_ids=positions, memory=memory)[0, 0], expected)


def test_transformer_xl_has_the_logits_loss_and_gradients_of_the_original():
    config = XLConfig(layers=2, hidden=16, heads=2, vocab_size=32, max_positions=6, mem_length=8)
    model = loaded(config, XL)
    memory, segment = model.new_memory(), 1
    for step in range(3):
        batch = under(f"step{step}/", XL)
        starts = batch["attention_mask"].sum(2) == 1  # Such a token sees only itself.
        segments = segment + starts.cumsum(1)
        segment = segments[:, -1:]
        hidden = model.hidden_states(batch["tokens"], segment_ids=segments, memory=memory)
        loss = checked_loss(model, hidden, batch)
    loss.backward()
    check_gradients(model, XL)


def test_names_may_have_the_prefix_of_the_port_but_must_be_known():
    weights = under("weights/", BLOCK)
    ported = from_glm_names({f"glm.{name}": x for name, x in weights.items()})
    assert ported.keys() == glm().state_dict().keys()
    with pytest.raises(DataError, match=r"pool_layer\.weight"):
        from_glm_names({"pool_layer.weight": torch.zeros(1)})
