import copy

import numpy as np
import pytest
import torch

import tokenmill as tm

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def scored(metric, *batch):
    metric.update(*batch)
    return metric.get_metric()


def test_accuracy_takes_the_argmax_masks_and_sums_over_batches():
    metric = tm.Accuracy()
    scores = torch.eye(3, dtype=torch.bfloat16)[torch.tensor([[0, 1, 2], [2, 2, 2]])]
    metric.update(scores.requires_grad_(), torch.tensor([[0, 1, 0], [1, 2, 2]]), [3, 1])
    assert metric.get_metric() == {"acc": 0.5}
    assert scored(metric, [1, 1, 1], [1, 0, 0]) == {"acc": 0.428571}


def test_a_texts_length_does_not_mask_its_one_label():
    assert scored(tm.Accuracy(), [1, 0], [1, 1], [0, 7]) == {"acc": 0.5}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([1, 0], [[1], [0]]), "shape"),
        (([[0.9], [0.1]], [1, 0]), "only one class"),
        (([0.9, 0.1], [1, 0]), "fractions"),
        (([[1], [0]], [[1], [0]], [1]), "Give 2 lengths"),
    ],
)
def test_what_would_be_scored_wrongly_is_refused(batch, message):
    with pytest.raises(tm.TokenmillError, match=message):
        tm.Accuracy().update(*batch)


def test_class_scores():
    # Right, guessed and true are 2, 3, 3 for a; 1, 3, 2 for b; 0, 0, 1 for c.
    batch = [0, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 2]
    metric = tm.ClassifyFPreRecMetric
    assert scored(metric(), *batch) == {"f": 0.5, "pre": 0.5, "rec": 0.5}
    assert scored(metric(f_type="macro"), *batch) == {
        "f": 0.355556,
        "pre": 0.333333,
        "rec": 0.388889,
    }
    labels = tm.Vocabulary(padding=None, unknown=None)
    labels.update(["a", "b", "c"])
    assert scored(metric(labels, ["a", "c"], only_gross=False, beta=2), *batch) == {
        "f": 0.454545,
        "pre": 0.333333,
        "rec": 0.5,
        "f-b": 0.454545,
        "pre-b": 0.333333,
        "rec-b": 0.5,
    }


def test_span_scores():
    truth = np.array([[1, 2, 0, 3, 3], [3, 4, 1, 1, 1]])  # PER 0-2, LOC 3, LOC 4; LOC 0-2.
    guess = np.array([[1, 2, 0, 3, 4], [4, 4, 0, 0, 0]])  # PER 0-2, LOC 3-5; LOC 0-2.
    assert scored(tm.SpanFPreRecMetric(TAGS), guess, truth, [5, 2]) == {
        "f": 0.571429,
        "pre": 0.666667,
        "rec": 0.5,
    }


def test_end_and_single_tags_close_a_span():
    metric = tm.SpanFPreRecMetric(["B", "M", "E", "S"], "bmes")
    assert scored(metric, [[0, 2, 3, 3, 3]], [[0, 2, 3, 0, 2]])["rec"] == 0.666667
    with pytest.raises(tm.TokenmillError, match="holds 'O'"):
        tm.SpanFPreRecMetric(TAGS, "bmes")


def test_unmasked_padding_is_not_scored_as_a_mistake():
    scores, target = np.array([[[0.0, 1.0], [1.0, 0.0]]]), [[1, -100]]
    metric = tm.Accuracy()
    with pytest.raises(tm.TokenmillError, match="target holds -100"):
        metric.update(scores, target)
    metric.update(scores, target, seq_len=[1])
    assert metric.get_metric() == {"acc": 1}


@pytest.mark.parametrize("aggregate", [None, True, False])
@pytest.mark.parametrize("backend", ["auto", "torch", None])
def test_metrics_take_fastnlps_backend_and_aggregation(backend, aggregate):
    options = {"backend": backend, "aggregate_when_get_metric": aggregate}
    for metric, scores in (
        (tm.Accuracy(**options), {"acc": 0.5}),
        (tm.ClassifyFPreRecMetric(**options), {"f": 0.5, "pre": 0.5, "rec": 0.5}),
        (tm.SpanFPreRecMetric(["O", "B-X"], **options), {"f": 0.666667, "pre": 0.5, "rec": 1}),
    ):
        twin = copy.deepcopy(metric.to("cpu"))
        twin.update([[1, 1]], [[1, 0]])
        assert twin.get_metric() == scores
        assert not any(metric.get_metric().values())
    with pytest.raises(tm.TokenmillError, match="Did you mean torch"):
        tm.Accuracy(backend="troch")
