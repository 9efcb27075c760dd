"""Models as people write them, and random ones, compute the same after capture and wherever they are cut."""

from collections import namedtuple

import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rac_calibration.graph.adaptive_pools import with_fixed_windows
from rac_calibration.graph.capture import check_exportable
from rac_calibration.graph.operations import Graph, Node, Ref, Structure
from rac_calibration.parts.relevance import propagate
from rac_export.convert.onnx_parts import to_onnx
from rac_runtime import RacError
from rac_runtime.format.plan import TensorSpec
from rac_training.models.normalise import Normalise
from tests.models import PIXELS, SmallNet, random_images, scrambled, trunk_of

Outputs = namedtuple("Outputs", "logits aux")


class Returning(nn.Module):
    def __init__(self, pack, classes=10):
        super().__init__()
        self.stem, self.twice, self.head = (
            nn.Conv2d(3, 4, 3),
            nn.Conv2d(4, 4, 3, padding=1),
            nn.Linear(4, classes),
        )
        self.norm, self.act, self.pack = nn.BatchNorm2d(4), nn.SiLU(inplace=True), pack

    def forward(self, x, return_features=False, scale=None):
        x = self.stem(x).relu_()
        for _ in range(2):
            x = self.act(self.norm(self.twice(x)))
        features = x.mean((2, 3))
        return features if return_features else self.pack(self.head(features), features, x)


@pytest.mark.parametrize(
    "pack",
    [
        lambda logits, features, maps: (features, logits),
        lambda logits, features, maps: [logits, [maps], None],
        lambda logits, features, maps: Outputs(logits, -logits),
        lambda logits, features, maps: namedtuple("AuxFirst", "aux logits")(-logits, logits),
        lambda logits, features, maps: {"probs": logits.softmax(1), "Logits": logits, "loss": None},
        lambda logits, features, maps: {"embedding": features, "prediction": logits[..., None, None]},
    ],
)
def test_scores_are_found_among_the_outputs_of_a_model_that_reuses_layers(pack):
    model, images = scrambled(Returning(pack)), random_images(3)
    trunk = trunk_of(model)
    model.pack = lambda logits, *_: logits
    torch.testing.assert_close(trunk.graph(images)[0], model(Normalise(PIXELS)(images)))
    assert len(trunk.layers) == 3


@pytest.mark.parametrize(
    "pack",
    [
        lambda z, *_: z,
        lambda z, *_: z.sigmoid().squeeze(1),
        lambda z, *_: z.sigmoid()[:, 0],
        lambda z, *_: torch.cat([0 * z, z], 1).softmax(1)[:, 1],
    ],
)
def test_a_binary_model_s_one_output_becomes_two_logits(pack):
    model, images = scrambled(Returning(pack, classes=1)), random_images(3)
    trunk = trunk_of(model, 2)
    model.pack = lambda z, *_: z.sigmoid()[:, 0]
    torch.testing.assert_close(trunk.graph(images)[0].softmax(1)[:, 1], model(Normalise(PIXELS)(images)))


def test_relevance_passes_a_binary_model_s_one_output():
    trunk = trunk_of(scrambled(Returning(lambda z, *_: z.sigmoid(), classes=1)), 2)
    maps = trunk.layers[3].tensor
    assert propagate(trunk.graph, random_images(3), torch.eye(2)[[0, 1, 1]], [maps])[maps].any()


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, nn.Module.half])
def test_a_wrapped_or_half_model_is_taken_as_it_computes(wrap):
    model, images = scrambled(SmallNet()), random_images(2)
    expected = model(Normalise(PIXELS)(images))
    torch.testing.assert_close(trunk_of(wrap(model)).graph(images)[0], expected, atol=0.01, rtol=0)


def test_an_operation_with_no_onnx_form_is_named_before_any_training():
    trunk = trunk_of(Returning(lambda logits, *_: torch.special.i0e(logits)))
    with pytest.raises(RacError, match=r"cannot be written as ONNX.*i0e"):
        check_exportable(trunk.graph)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=3))
def test_fixed_windows_pool_as_adaptive_ones_do_on_any_grid(axes):
    sizes, cells = zip(*axes, strict=True)
    pool = Node("pooled", f"adaptive_max_pool{len(axes)}d.default", [Ref("maps"), list(cells)], item=0)
    graph = Graph(Structure(["maps"], [pool], ["pooled"], {"maps": TensorSpec((2, *sizes))}), {})
    maps = torch.randn(3, 2, *sizes, generator=torch.Generator().manual_seed(0))
    assert torch.equal(with_fixed_windows(graph)(maps)[0], graph(maps)[0])


def test_pooling_to_grids_that_do_not_divide_is_written_as_onnx():
    pools = nn.AdaptiveMaxPool2d((4, 7)), nn.AdaptiveAvgPool2d(3), nn.Flatten(2), nn.AdaptiveMaxPool1d(5)
    model, images = nn.Sequential(nn.Conv2d(3, 2, 3), *pools, nn.Flatten()), random_images(3)
    written = ir.to_proto(to_onnx("whole", trunk_of(model).graph))
    session = onnxruntime.InferenceSession(written.SerializeToString())
    (logits,) = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(Normalise(PIXELS)(images)))


class Gated(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.first, self.gate = nn.Conv2d(3, 4, 3), gate
        self.squeeze, self.head = nn.Conv2d(4, 4, 1), nn.Linear(4, 10)

    def forward(self, x):
        return self.head(self.gate(self, self.first(x).relu()).mean((2, 3)))


@pytest.mark.parametrize(
    "gate",
    [
        lambda model, x: model.squeeze(x.mean((2, 3), keepdim=True)).sigmoid() * x,
        lambda model, x: x * F.hardsigmoid(model.squeeze(F.adaptive_avg_pool2d(x, 1))),
        lambda model, x: x.sigmoid() * x,
        lambda model, x: F.hardswish(F.gelu(F.silu(x))),
        lambda model, x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2),
        lambda model, x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 1e-6).sqrt(),
    ],
)
def test_a_gate_or_norm_leaves_each_unit_its_relevance(gate):
    torch.manual_seed(0)
    trunk, images, at_output = trunk_of(Gated(gate)), random_images(2), torch.eye(10)[:2]
    before, after = trunk.layers[1].tensor, [n for n in trunk.graph.nodes if n.kind == "mean"][-1].refs[0]
    relevance = propagate(trunk.graph, images, at_output, [before, after])
    assert relevance[after].any()
    torch.testing.assert_close(relevance[before], relevance[after])


STEPS = {
    "convolution": lambda conv, a, b: conv(a).relu(),
    "sum": lambda conv, a, b: F.silu(conv(a) + b),
    "gate": lambda conv, a, b: a * conv(b.mean((2, 3), keepdim=True)).sigmoid(),
    "mix": lambda conv, a, b: torch.cat([conv(a).chunk(2, 1)[0], b[:, 2:]], 1),
    "in place": lambda conv, a, b: conv(a).add_(b).relu_(),
    "norm": lambda conv, a, b: F.gelu(F.layer_norm(conv(a).permute(0, 2, 3, 1), [4])).permute(0, 3, 1, 2),
}


class RandomGraph(nn.Module):
    """Each step reads any two earlier values, through one of a few layers that the steps share."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.stem, self.head = steps, nn.Conv2d(3, 4, 3), nn.Linear(4, 10)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=groups), nn.BatchNorm2d(4))
            for groups in (1, 2, 4)
        )

    def forward(self, x):
        values = [self.stem(x)]
        for kind, layer, other in self.steps:
            values.append(STEPS[kind](self.layers[layer], values[-1], values[other % len(values)]))
        return self.head(values[-1].mean((2, 3)))


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 9)), min_size=2, max_size=6
    ),
    st.randoms(use_true_random=True),
)
def test_a_random_graph_s_segments_chain_to_the_model(steps, random):
    model, values = scrambled(RandomGraph(steps)), {"images": random_images(random.randint(1, 3))}
    trunk = trunk_of(model)
    layers = [layer for layer in trunk.layers.values() if random.random() < 0.6]
    for segment in trunk.segments(layers):
        outputs = segment(*(values[name] for name in segment.structure.inputs))
        values |= zip(segment.structure.outputs, outputs, strict=True)
    torch.testing.assert_close(
        values[trunk.logits], model(Normalise(PIXELS)(values["images"])), atol=1e-4, rtol=1e-4
    )
    wanted = [layer.tensor for layer in layers]
    relevance = propagate(trunk.graph, values["images"], values[trunk.logits].softmax(1), wanted)
    assert all(relevance[name].shape == values[name].shape for name in wanted)
