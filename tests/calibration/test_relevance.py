import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rac_calibration.graph.capture import capture
from rac_calibration.parts.relevance import propagate, relevance_matrices
from rac_runtime import RacError
from rac_runtime.format.plan import TensorSpec
from tests.models import SmallNet, random_images, scrambled, trunk_of


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def relevance_at_input(function, x, at_output):
    x, at_output = (torch.as_tensor(v, dtype=torch.float32)[None] for v in (x, at_output))
    graph = capture(Function(function), {"x": TensorSpec(tuple(x.shape[1:]))}, ["y"])
    return propagate(graph, x, at_output, ["x"])["x"][0]


def assert_values(actual, values):
    torch.testing.assert_close(actual.flatten(), torch.tensor(values, dtype=torch.float32))


def with_weights(layer, weight, bias=7.0):
    layer.weight.data = torch.tensor(weight, dtype=torch.float32).view_as(layer.weight)
    layer.bias.data.fill_(bias)
    return layer


def test_linear_by_hand():
    # Contributions 1, 3 and -4. The positive ones share 2 as 1:3, the negative one takes -1, bias nothing.
    layer = with_weights(nn.Linear(3, 1), [1, 1.5, -1])
    assert_values(relevance_at_input(layer, [1, 2, 4], [1]), [0.5, 1.5, -1])


def test_negative_inputs_count_by_the_sign_of_their_contribution():
    # Contributions 2, 6, -1 and -3.
    layer = with_weights(nn.Linear(4, 1), [2, -3, 1, -3])
    assert_values(relevance_at_input(layer, [1, -2, -1, 1], [1]), [0.5, 1.5, -0.25, -0.75])


def test_convolution_by_hand():
    # The windows contribute (1, -2, 3) with relevance 1, and (2, -3, 2) with relevance 4.
    layer = with_weights(nn.Conv2d(1, 1, (1, 3)), [1, -1, 1])
    assert_values(relevance_at_input(layer, [[[1, 2, 3, 2]]], [[[1, 4]]]), [0.5, -1 + 4, 1.5 - 4, 4])


@pytest.mark.parametrize(("gain", "values"), [(3.0, [2, -1]), (-3.0, [-1, 2])])
def test_batch_norm_after_a_convolution_matters_by_its_sign(gain, values):
    layers = nn.Sequential(with_weights(nn.Conv2d(2, 1, 1), [1, -1]), with_weights(nn.BatchNorm2d(1), [gain]))
    assert_values(relevance_at_input(layers, [[[1]], [[2]]], [[[1]]]), values)


def test_lone_batch_norm_and_relu_pass_relevance_on():
    layers = nn.Sequential(with_weights(nn.BatchNorm2d(1), [3.0]), nn.ReLU())
    assert_values(relevance_at_input(layers, [[[1, 2]]], [[[5, 6]]]), [5, 6])


def test_max_pool_gives_all_to_the_winner():
    assert_values(relevance_at_input(nn.MaxPool2d(2), [[[1, 5], [2, 3]]], [[[2]]]), [0, 2, 0, 0])


@pytest.mark.parametrize(
    "pool", [nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), lambda x: x.mean((2, 3), keepdim=True)]
)
def test_average_pool_shares_in_proportion(pool):
    assert_values(relevance_at_input(pool, [[[1, 4], [0, 3]]], [[[2]]]), [0.25, 1, 0, 0.75])


def test_residual_sum_shares_in_proportion():
    assert_values(relevance_at_input(lambda x: x[:, :2] + x[:, 2:], [1, 6, 3, -2], [4, 1]), [1, 1.5, 3, -0.5])


def test_concatenation_hands_each_source_its_own_and_branches_add_up():
    def join(x):
        return torch.cat([x[:, 1:], x], 1)

    assert_values(relevance_at_input(join, [0, 9], [1, 2, 4]), [2, 5])


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(1, 2), st.integers(0, 1), st.sampled_from([1, 2]))
def test_convolution_equals_the_rule_written_out_for_every_connection(seed, stride, padding, groups):
    torch.manual_seed(seed)
    layer, x = nn.Conv2d(4, 2, 3, stride, padding, groups=groups), torch.randn(4, 5, 5)
    at_output = torch.randn_like(layer(x))
    contributions = torch.autograd.functional.jacobian(layer, x).view(at_output.numel(), -1) * x.flatten()
    values = torch.zeros(x.numel())
    for row, relevance in zip(contributions, at_output.flatten(), strict=True):
        for factor, side in ((2, row.clamp_min(0)), (-1, row.clamp_max(0))):
            if side.any():
                values += factor * relevance * side / side.sum()
    torch.testing.assert_close(
        relevance_at_input(layer, x, at_output).flatten(), values, atol=1e-4, rtol=1e-4
    )


def test_matrix_is_each_class_s_mean_over_images_and_positions():
    trunk = trunk_of(scrambled(SmallNet()))
    layers, images, labels = (
        [trunk.layers[2], trunk.layers[5]],
        random_images(5),
        torch.tensor([3, 0, 3, 3, 0]),
    )
    matrices = relevance_matrices(trunk, layers, [(images[:2], labels[:2]), (images[2:], labels[2:])], 10)
    for layer in layers:
        singly = [
            propagate(trunk.graph, image[None], F.one_hot(label[None], 10).float(), [layer.tensor])[
                layer.tensor
            ]
            for image, label in zip(images, labels, strict=True)
        ]
        for label in (0, 3):
            mean = torch.cat(singly)[labels == label].mean((0, 2, 3))
            assert mean.any()
            torch.testing.assert_close(matrices[layer.number][label], mean, atol=1e-4, rtol=1e-3)
        assert not matrices[layer.number][1].any()


def test_an_operation_with_no_rule_is_named():
    with pytest.raises(RacError, match="cumsum"):
        relevance_at_input(lambda x: x.cumsum(1), [1, 2], [1, 1])
