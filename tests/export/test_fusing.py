"""Generated kernels, compiled for the host from the source that NVRTC gets, against PyTorch."""

import ctypes
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rac_calibration.graph.capture import capture
from rac_calibration.parts.fused_gates import ExitGate, LastGate, ShortcutGate
from rac_calibration.parts.fusion import Fusion, OpenFusion
from rac_calibration.parts.gates import ArgmaxGate, EarlyGate, FinalGate, SoftmaxGate
from rac_export.convert.fusing.lowering import lowered
from rac_export.convert.fusing.source import kernel_source
from rac_runtime import Preprocessing
from rac_runtime.format.plan import IMAGES, TensorSpec
from rac_runtime.format.verdicts import ACTION, CONFIDENCE, LABEL
from rac_training.models.normalise import Normalise
from tests.simulation.generated import on_host
from tests.simulation.pytorch import with_cudnn_s_operations

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def run_on_host(graph, inputs, warp=1):
    shape = graph.structure.specs[graph.structure.outputs[0]].shape
    output = torch.full((len(inputs[0]), *shape), math.nan)
    addresses = (ctypes.c_uint64 * (len(inputs) + 1))(*(x.data_ptr() for x in (*inputs, output)))
    on_host(kernel_source(graph), warp).run(-(-math.prod(shape) // 64), len(output), 64, addresses)
    return output


class Reading(nn.Module):
    """Something else than a gate's packed verdict."""

    def __init__(self, gate, read):
        super().__init__()
        self.gate, self.read = gate, read

    def forward(self, *inputs):
        return self.read(self.gate.judge(*inputs), *inputs)


def gate_graph(kind, classes, read=None):
    def last(sources):
        return LastGate(OpenFusion(Fusion(torch.linspace(0.4, 0.9, sources)), -1.0), care)

    care = torch.linspace(1, 3, classes)
    gate, widths, thresholds = {
        "exit": (ExitGate(OpenFusion(Fusion(torch.tensor([0.7, 0.4])), 0.5), care), [classes] * 2, 2),
        "shortcut": (ShortcutGate(last(3), last(1)), [classes] * 3, 3),
        "early": (EarlyGate(Fusion(torch.tensor([0.7, 0.4]))), [classes] * 2, 1),
        "final": (FinalGate(Fusion(torch.ones(3))), [classes] * 3, 0),
        "argmax": (ArgmaxGate([(2, 0), (1, 2, 0)], classes), [1, 1, 3, 4], 0),
        "softmax": (SoftmaxGate(0.8), [classes], 0),
    }[kind]
    inputs = {f"source{i}": TensorSpec((width,)) for i, width in enumerate(widths)}
    gate = Reading(gate, read) if read else gate
    return capture(gate, inputs | dict.fromkeys(f"threshold{i}" for i in range(thresholds)), ["verdict"])


def inputs_for(graph, rows, thresholds):
    """Whole numbers make ties, and some rows are not numbers."""
    scores = [torch.zeros(rows, *x.shape[1:]) for x in graph.example_inputs(2) if x.ndim == 2]
    shared = 3 * torch.randn(rows, 100)
    for each in scores:
        each += shared[:, : each.shape[1]] + torch.randn_like(each)
    scores[-1][:2] = scores[-1][:2].round()
    scores[0][2, -1], scores[-1][3, 0], scores[-1][4, 0] = math.nan, math.inf, -math.inf
    return [*scores, *(torch.tensor([t]) for t in thresholds)][: len(graph.structure.inputs)]


KINDS = ["exit", "shortcut", "early", "final", "argmax", "softmax"]


@pytest.fixture(scope="module", params=KINDS)
def gate(request):
    return gate_graph(request.param, 3)


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.lists(st.sampled_from([0.0, 0.55, 0.9, 1.0]), min_size=3, max_size=3))
def test_each_gate_s_kernel_gives_its_verdicts(gate, seed, thresholds):
    torch.manual_seed(seed)
    inputs = inputs_for(gate, 100, thresholds)
    torch.testing.assert_close(run_on_host(gate, inputs), gate(*inputs)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_gate_s_probabilities_make_a_part_of_their_own(kind):
    torch.manual_seed(0)
    graph = gate_graph(kind, 3, lambda verdict, *_: verdict.probabilities)
    inputs = [x[5:] if x.ndim == 2 else x for x in inputs_for(graph, 100, [0.9, 0.5, 0.0])]
    probabilities, (verdicts,) = run_on_host(graph, inputs), gate_graph(kind, 3)(*inputs)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(95))
    of_label = probabilities.gather(1, verdicts[:, LABEL, None].long())[:, 0]
    assert (verdicts[:, CONFIDENCE] <= of_label + 1e-5).all()
    assert (verdicts[:, CONFIDENCE] / of_label).nanmedian() > 0.9


def test_one_more_condition_for_leaving_stays_in_the_gate_s_kernel():
    torch.manual_seed(0)
    graph = gate_graph("exit", 3, lambda verdict, scores, *_: verdict.only_where(scores[:, 0] > 0).packed())
    inputs = [x[5:] if x.ndim == 2 else x for x in inputs_for(graph, 100, [0.5, 0.0])]
    plain, allowed = gate_graph("exit", 3)(*inputs)[0][:, ACTION], inputs[0][:, 0] > 0
    assert plain[~allowed].any()
    assert torch.equal(run_on_host(graph, inputs)[:, ACTION], plain * allowed)


def test_a_warp_s_threads_share_the_reductions():
    torch.manual_seed(0)
    graph = gate_graph("shortcut", 70)
    inputs = inputs_for(graph, 8, [0.9, 0.55, 0.55])
    torch.testing.assert_close(run_on_host(graph, inputs, warp=32), graph(*inputs)[0], atol=1e-5, rtol=0)


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.ReLU())
        self.before, self.main, self.side = nn.BatchNorm2d(4), nn.Conv2d(4, 6, 3, 2, 1), nn.Conv2d(4, 6, 1, 2)
        self.depthwise = nn.Conv2d(6, 6, 3, padding=1, groups=6)
        self.head = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 5), SoftmaxGate())

    def forward(self, x):
        x = self.stem(x.flip(3))
        x = (self.main(self.before(x)) + self.side(x)).relu()
        return self.head(self.depthwise(x).relu().mean((2, 3)))


@pytest.mark.parametrize(("mean", "bgr"), [((0.4, 0.5, 0.6), True), ((0.3,), False)])
def test_a_net_is_lowered_to_few_launches_with_the_same_results(mean, bgr):
    torch.manual_seed(0)
    with_cudnn_s_operations()
    pixels = Preprocessing(10, 14, mean, mean, bgr=bgr)
    net = nn.Sequential(Normalise(pixels), Block(len(mean)))
    images = torch.randint(256, (9, *pixels.shape), dtype=torch.uint8)
    net(images)  # moves the norms' statistics
    graph = capture(net, {IMAGES: TensorSpec(pixels.shape, "uint8")}, ["verdict"])
    head, layers, gate = lowered(graph)
    assert (head.fused, layers.fused, gate.fused) == (True, False, True)
    assert [node.kind for node in layers.graph.nodes] == [
        *("cudnn_convolution_relu", "max_pool2d", "addcmul", "conv2d", "cudnn_convolution_add_relu"),
        *("conv2d", "relu", "mean", "linear"),
    ]
    verdicts = run_on_host(gate.graph, layers.graph(run_on_host(head.graph, [images])))
    torch.testing.assert_close(verdicts, graph(images)[0])
