"""What every family of language models promises."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from tokenmill.core.errors import ConfigError
from tokenmill.models.glm import GLMConfig
from tokenmill.models.gpt import GPTConfig
from tokenmill.models.llama import LlamaConfig
from tokenmill.models.loss import summed_cross_entropy
from tokenmill.models.lstm import LSTMConfig
from tokenmill.models.xl import XLConfig

SIZES = {"layers": 2, "hidden": 16, "vocab_size": 50, "max_positions": 12, "init_std": 0.3}
CONFIGS = {
    "gpt": GPTConfig(**SIZES, heads=2),
    "glm": GLMConfig(**SIZES, heads=2, mem_length=12),
    "xl": XLConfig(**SIZES, heads=2, window=5),
    "llama": LlamaConfig(**SIZES, heads=4, kv_heads=2, qk_norm=True),
    "lstm": LSTMConfig(**SIZES),
}
IDS = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(0))
SEGMENTS = torch.tensor([[1] * 5 + [2] * 7, [1] * 12, [0] * 2 + [1] * 6 + [2] * 4])
every_family = pytest.mark.parametrize("family", CONFIGS)
with_memory = pytest.mark.parametrize("family", ["glm", "xl", "lstm"])


def build(family, **changes):
    torch.manual_seed(0)
    return replace(CONFIGS[family], **changes).build()


def gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@every_family
def test_a_token_sees_neither_the_future_nor_other_segments(family):
    model = build(family)
    assert_close(model(IDS)[:, :7], model(IDS[:, :7]))
    alone = model(IDS[:1, 5:], position_ids=torch.arange(5, 12))
    assert_close(model(IDS, segment_ids=SEGMENTS)[:1, 5:], alone)
    assert not torch.allclose(model(IDS)[:1, 5:], alone, atol=0.01)


@pytest.mark.parametrize("family", ["gpt", "glm", "llama"])
def test_the_prefix_sees_itself_whole_and_nothing_after(family):
    model, sep = build(family), torch.tensor([0, 4, 5])
    changed = (IDS + (torch.arange(12) == 4)) % 50
    moved = (model(IDS, sep=sep) - model(changed, sep=sep))[:, 0].abs().amax(1) > 1e-4
    assert moved.tolist() == [False, False, True]


@pytest.mark.parametrize("family", ["xl", "lstm"])
def test_a_model_that_cannot_look_ahead_refuses_a_prefix(family):
    with pytest.raises(ConfigError, match="takes no sep"):
        build(family)(IDS, sep=4)


@every_family
@pytest.mark.parametrize("segments", [None, SEGMENTS])
def test_a_cache_gives_the_logits_of_one_pass_and_follows_its_rows(family, segments):
    model, order = build(family), torch.tensor([2, 0, 0, 1])
    expected, memory = model(IDS, segment_ids=segments), model.new_memory(cache=True)
    rows = torch.arange(3)
    for part in (slice(0, 4), slice(4, 5), slice(5, 8), slice(8, 9), slice(9, 12)):
        own = None if segments is None else segments[rows, part]
        assert_close(model(IDS[rows, part], segment_ids=own, memory=memory), expected[rows, part])
        memory.reorder(order)
        rows = rows[order]


@with_memory
def test_memory_carries_rows_on_through_a_checkpoint_unless_they_are_reset(family):
    model, later = build(family), torch.arange(6, 12)
    memory, restored = model.new_memory(), model.new_memory()
    model(IDS[:, :6], memory=memory)
    memory.hide(torch.tensor([False, True, False]))
    assert not any(tensor.requires_grad for tensor in memory.state_dict().values())
    restored.load_state_dict(memory.state_dict())
    found = model(IDS[:, 6:], position_ids=later, memory=restored)
    assert_close(found[::2], model(IDS)[::2, 6:])
    assert_close(found[1], model(IDS[:, 6:], position_ids=later)[1])
    assert restored.size == restored.length
    with pytest.raises(ConfigError, match="holds 3 rows and the input 2"):
        model(IDS[:2], memory=restored)


@every_family
def test_loss_and_gradients_are_those_of_the_plain_computation(family):
    model, targets, mask = build(family).double(), IDS.roll(1), (IDS % 3 > 0).double()
    plain = functional.cross_entropy(model(IDS).transpose(1, 2), targets, reduction="none")
    fast = summed_cross_entropy(model.hidden_states(IDS), model.output_weight, targets, mask, 7)
    assert_close(gradients(model, fast / 9), gradients(model, (plain * mask).sum() / 9))


@pytest.mark.parametrize("family", ["gpt", "glm", "xl", "llama"])
def test_recomputed_blocks_give_the_same_gradients_and_memory(family):
    def second_step(recompute):
        model, calls = build(family, dropout=0.2), []
        model.checkpoint_activations = recompute
        memory = model.new_memory()
        model(IDS, memory=memory)
        model.blocks[0].attention.register_forward_hook(lambda *_: calls.append(1))
        found = gradients(model, model(IDS, memory=memory).square().mean())
        assert len(calls) == 1 + recompute
        return found, memory.state_dict()

    assert_close(second_step(True), second_step(False), atol=0, rtol=0)


@every_family
def test_half_precision_stays_close(family):
    model = build(family, init_std=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(IDS, segment_ids=SEGMENTS)
    found.sum().backward()
    expected = model(IDS, segment_ids=SEGMENTS)
    assert_close(found.float(), expected, atol=0.05, rtol=0)
    assert_close(model.bfloat16()(IDS, segment_ids=SEGMENTS).float(), expected, atol=0.1, rtol=0)


@every_family
def test_a_model_built_on_the_meta_device_needs_only_its_weights(family):
    with torch.device("meta"):
        hollow = CONFIGS[family].build()
    assert all(parameter.is_meta for parameter in hollow.parameters())
    model = build(family)
    hollow.load_state_dict(model.state_dict(), assign=True)
    assert_close(hollow(IDS), model(IDS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position_ids": torch.full((3, 2, 12), 13)}, "14 positions"),
        ({"position_ids": torch.full((3, 12), -1)}, "position_ids holds -1"),
        ({"position_ids": torch.zeros(3, 3, 12).long()}, "position_ids has shape"),
        ({"segment_ids": SEGMENTS.float()}, "segment_ids holds torch.float32"),
        ({"sep": torch.tensor([1, 2])}, "sep has shape"),
        ({"sep": 13}, "sep holds 13"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        build("glm")(IDS, **arguments)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("glm", {"heads": 3}, "one of 1, 2, 4, 8, 16"),
        ("llama", {"kv_heads": 3}, "does not divide model.heads"),
        ("llama", {"head_size": 5}, "even"),
        ("xl", {"mem_length": -1}, "model.mem_length"),
        ("lstm", {"vocab_size": None}, "needs vocab_size"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(family, change, message):
    with pytest.raises(ConfigError, match=message):
        build(family, **change)
