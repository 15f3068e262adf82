import pytest
import torch
from torch.nn import functional

from tokenmill.models.loss import summed_cross_entropy


def problem(dtype):
    torch.manual_seed(0)
    hidden = torch.randn(3, 11, 16, dtype=dtype, requires_grad=True)
    weight = torch.randn(97, 16, dtype=dtype, requires_grad=True)
    mask = torch.tensor([0.0, 1.0, 0.5])[torch.randint(3, (3, 11))]
    return hidden, weight, torch.randint(97, (3, 11)), mask


def plain(hidden, weight, targets, mask):
    logits = (hidden @ weight.T).transpose(1, 2)
    return (functional.cross_entropy(logits, targets, reduction="none") * mask).sum()


def with_gradients(loss, inputs):
    return loss, *torch.autograd.grad(loss / 7, inputs[:2])


@pytest.mark.parametrize("chunk_rows", [1, 5, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_loss_and_gradients_equal_the_plain_computation(chunk_rows, dtype):
    inputs = problem(dtype)
    expected = with_gradients(plain(*inputs), inputs)
    found = with_gradients(summed_cross_entropy(*inputs, chunk_rows), inputs)
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(summed_cross_entropy(*inputs, chunk_rows), expected[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_close(dtype):
    inputs = problem(torch.float32)
    with torch.autocast("cpu", dtype):
        loss = summed_cross_entropy(*inputs, 5)
    expected = with_gradients(plain(*inputs), inputs)
    torch.testing.assert_close(with_gradients(loss, inputs), expected, atol=0.02, rtol=0.01)


def test_a_very_unlikely_target_keeps_a_finite_loss():
    hidden, weight, targets, mask = problem(torch.float32)
    inputs = (hidden * 100, weight, targets, mask)
    torch.testing.assert_close(summed_cross_entropy(*inputs), plain(*inputs))


def test_masked_targets_are_never_read():
    inputs = hidden, weight, targets, mask = problem(torch.float32)
    loss = summed_cross_entropy(hidden, weight, torch.full_like(targets, -100), mask * 0)
    assert not any(value.any() for value in with_gradients(loss, inputs))
