import msgspec
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from rac_calibration.graph.operations import Graph
from rac_calibration.parts.relevance import propagate
from rac_runtime import Preprocessing, RacError
from rac_training.models.architectures import ARCHITECTURES
from rac_training.models.normalise import Normalise
from rac_training.models.scores import WithSpareOutputs
from tests.models import PIXELS, SmallNet, random_images, scrambled, trunk_of


@pytest.fixture(scope="module")
def model():
    return scrambled(SmallNet())


@pytest.fixture(scope="module")
def trunk(model):
    return trunk_of(model)


def test_layers_count_convolutions_but_not_shortcuts(trunk):
    assert [(layer.number, layer.shape, layer.live) for layer in trunk.layers.values()] == [
        (1, (8, 8, 8), 1),
        (2, (8, 4, 4), 2),
        (3, (8, 4, 4), 1),
        (4, (16, 2, 2), 2),
        (5, (16, 2, 2), 1),
        (6, (8, 2, 2), 2),
        (7, (24, 2, 2), 1),
    ]


def test_a_layer_is_its_maps_after_the_sum_and_relu(model, trunk):
    images = random_images(2)
    maps = model.blocks[0](model.stem(Normalise(PIXELS)(images)))
    torch.testing.assert_close(trunk.tapped([trunk.layers[3]], logits=False)(images)[0], maps)


@given(st.sets(st.integers(1, 7), min_size=1), st.integers(1, 5))
def test_segments_chain_to_the_model_wherever_it_is_cut(model, trunk, numbers, batch):
    values = {"images": random_images(batch)}
    segments = trunk.segments([trunk.layers[number] for number in sorted(numbers)])
    for segment in segments:
        outputs = segment(*(values[name] for name in segment.structure.inputs))
        values |= zip(segment.structure.outputs, outputs, strict=True)
    torch.testing.assert_close(values[trunk.logits], model(Normalise(PIXELS)(values["images"])))
    assert sum(sum(segment.node_macs()) for segment in segments) == trunk.macs


@pytest.mark.parametrize(("name", "layers"), [("vgg16", 13), ("resnet18", 17), ("resnet34", 33)])
def test_reference_architectures_have_the_paper_s_layer_numbers(name, layers):
    trunk = trunk_of(ARCHITECTURES[name](4, width=2), 4, Preprocessing(32, 32, PIXELS.mean, PIXELS.std))
    assert list(trunk.layers) == list(range(1, layers + 1))


def test_macs_by_hand_and_a_final_softmax_is_dropped():
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    trunk = trunk_of(nn.Sequential(layers, nn.Softmax(1)))
    assert trunk.macs == 6 * 6 * 4 * 27 + 144 * 10
    images = random_images(2)
    torch.testing.assert_close(trunk.graph(images)[0], layers(Normalise(PIXELS)(images)))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
@pytest.mark.parametrize("is_class", [None, [False, True, False, True, True]])
def test_spare_outputs_are_cut_from_the_logits(ending, is_class):
    layers, images = Headed(lambda x: x.mean((2, 3))), random_images(2)
    model = nn.Sequential(layers, ending)
    trunk = trunk_of(WithSpareOutputs(model, is_class) if is_class else model, 3)
    expected = layers(Normalise(PIXELS)(images))[:, [1, 3, 4] if is_class else [0, 1, 2]]
    torch.testing.assert_close(Graph.from_files(trunk.graph.to_files())(images)[0], expected)


def test_a_stored_graph_computes_the_same(trunk):
    images = random_images(2)
    torch.testing.assert_close(Graph.from_files(trunk.graph.to_files())(images), trunk.graph(images))


def test_a_stored_graph_cannot_name_a_file(trunk):
    files = trunk.graph.to_files()
    structure = msgspec.json.decode(files["json"])
    structure["nodes"][0] |= {"op": "from_file.default", "args": ["notes.txt"]}
    with pytest.raises(msgspec.ValidationError, match="not supported"):
        Graph.from_files(files | {"json": msgspec.json.encode(structure)})


def test_the_user_s_model_is_left_as_it_was():
    model = SmallNet().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trunk_of(model)
    assert model.training
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 10, 3), head
        prune.l1_unstructured(self.first, "weight", 0.5)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu())


@pytest.mark.parametrize(
    ("head", "logits"),
    [
        (lambda x: F.adaptive_avg_pool2d(x, 1).squeeze(), lambda x: x.mean((2, 3))),
        (lambda x: F.adaptive_avg_pool2d(x, 1).log_softmax(1).flatten(1), lambda x: x.mean((2, 3))),
        (lambda x: x.amax((2, 3)).sigmoid(), lambda x: x.amax((2, 3))),
        (lambda x: F.interpolate(x, scale_factor=2).flatten(2).max(2)[0], lambda x: x.amax((2, 3))),
        (lambda x: torch.cat([x[:, :8].sum((2, 3)), torch.zeros(x.size(0), 2)], 1), None),
    ],
)
def test_pruned_models_with_heads_as_people_write_them(head, logits):
    torch.manual_seed(0)
    model, image = Headed(head), random_images(1)
    trunk = trunk_of(model)
    model.head = logits or head
    torch.testing.assert_close(trunk.graph(image)[0], model(Normalise(PIXELS)(image)))
    winner, maps = F.one_hot(trunk.graph(image)[0].argmax(1), 10).float(), trunk.layers[2].tensor
    assert propagate(trunk.graph, image, winner, [maps])[maps].sum() == pytest.approx(1, abs=1e-4)


class Branching(SmallNet):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Conditional(nn.Module):
    def forward(self, x):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return x.flatten(1)[:, :10]


class Random(SmallNet):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


@pytest.mark.parametrize(
    ("build", "classes", "cause"),
    [
        (Branching, 10, r"cannot capture .* at `return super\(\).forward\(x if x.sum\(\) > 0 else -x\)`"),
        (lambda: Headed(lambda x: torch.einsum("nchw->nc", x)), 10, "einsum"),
        (lambda: Headed(lambda x: torch.tensor(x.mean((2, 3)).numpy())), 10, r"numpy\(\)"),
        (lambda: Headed(lambda x: {"a": x.mean((2, 3)), "b": x.sum((2, 3))}), 10, "could be a or b"),
        (lambda: Headed(lambda x: x), 10, "a row of class scores for each image"),
        (Random, 10, "deterministic"),
        (SmallNet, 11, "there are 11 classes"),
        (lambda: Headed(lambda x: (x.flatten(1), x.mean((2, 3)))), 3, "160 and 10 scores"),
        (Conditional, 10, r"at `x = torch.cond\(.*` \(test_trunk.py, line \d+\): .*torch.where"),
        (lambda: nn.Conv2d(1, 10, 8), 10, "fails on 3x8x8 images"),
    ],
)
def test_models_that_cannot_work_are_refused(build, classes, cause):
    with pytest.raises(RacError, match=cause):
        trunk_of(build(), classes)
