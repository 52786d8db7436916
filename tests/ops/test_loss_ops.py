"""The losses' and the agent's ops, against loops over their definitions in float64."""

import random

import pytest
import torch

from mid_fast.ops.bundles import Mining, Perceptron
from mid_fast.ops.losses import identity_terms, triplet_terms
from mid_fast.ops.perceptron import perceptron
from tests.helpers import assert_close, in_float64, with_gradients


@pytest.mark.parametrize(("classes", "smoothing", "scale"), [(5, 0.1, 1), (2, 0.0, 3), (4500, 0.3, 30)])
def test_identity_terms(classes, smoothing, scale, kernel_device):
    logits, labels = scale * torch.randn(2, 6, classes) + 100, torch.tensor([classes - 1, 0, 1])

    def by_definition(logits):
        wanted = torch.full_like(logits, smoothing / classes)
        for row in range(6):
            wanted[:, row, labels[row % 3]] += 1 - smoothing
        return -(wanted * (logits - logits.logsumexp(2, keepdim=True))).sum(2)

    actual = with_gradients(lambda x: identity_terms(x, labels.to(x.device), smoothing), [logits.to(kernel_device)])
    assert_close(actual, with_gradients(by_definition, in_float64([logits])), 1e-5)


def triplets_by_definition(features, instances, mining):
    rows = []
    for part in features.unbind(1):
        points = [images.mean(0) for images in part.split(instances)]
        for positive, negative in zip(*mining[:2], strict=True):
            for anchor, own, others in zip(points, positive, negative, strict=True):
                far, near = ([(anchor - points[j]).norm() for j in mask.nonzero()] for mask in (own, others))
                rows.append((mining.margin + max(far) - min(near)).relu() if far and near else anchor.new_zeros(()))
    return torch.stack(rows).view(features.shape[1], len(mining.positive), -1)


def assert_right_triplets(features, instances, mining, device):
    on_device = Mining(mining.positive.to(device), mining.negative.to(device), mining.margin)
    actual = with_gradients(lambda x: triplet_terms(x, instances, on_device).terms, [features.to(device)])
    expected = with_gradients(lambda x: triplets_by_definition(x, instances, mining), in_float64([features]))
    assert expected[1].any()
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("seed", range(5))
def test_triplet_terms_of_random_shapes(seed, kernel_device):
    pick = random.Random(seed).choice
    points, instances, masks = pick([4, 7, 18]), pick([1, 3]), pick([1, 3])
    positive = torch.rand(masks, points, points) < 0.4
    negative = ~positive & ~torch.eye(points, dtype=torch.bool)
    positive[0, 1] = negative[0, 1] = False  # an anchor outside this pair of modalities
    features = torch.randn(points * instances, pick([1, 2]), pick([5, 64, 300]))
    assert_right_triplets(features, instances, Mining(positive, negative, 0.3), kernel_device)


def test_a_positive_that_coincides_with_its_anchor_pulls_nowhere(kernel_device):
    features, same = torch.randn(4, 1, 8), torch.tensor([0, 0, 1, 1])[:, None] == torch.tensor([0, 0, 1, 1])
    features[3] = features[2]
    negative = ~same
    negative[:2, 3] = False  # or the two would tie for the nearest
    assert_right_triplets(features, 1, Mining(same[None], negative[None], 9.0), kernel_device)


@pytest.mark.parametrize("sizes", [(32, 70, 64, 1), (5, 3, 9, 6), (1, 1, 1, 1), (130, 8, 8, 2)], ids=str)
def test_perceptron(sizes, kernel_device):
    rows, inputs, hidden, outputs = sizes
    tensors = [torch.randn(shape) for shape in ((rows, inputs), (hidden, inputs), hidden, (outputs, hidden), outputs)]
    tensors[2] += 1

    def by_definition(x, weight, bias, out_weight, out_bias):
        return torch.stack([out_weight @ (weight @ row + bias).clamp(min=0) + out_bias for row in x])

    actual = with_gradients(lambda x, *w: perceptron(x, Perceptron(*w)).out, [t.to(kernel_device) for t in tensors])
    assert_close(actual, with_gradients(by_definition, in_float64(tensors)), 1e-5)
