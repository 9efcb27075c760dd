"""What the two papers report, by data set and trunk. Shares are in percent."""

from typing import NamedTuple

DATA_SETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny-imagenet-200": "Tiny-ImageNet",
    "mnist": "MNIST",
}
TRUNKS = {"vgg16": "VGG16", "resnet18": "ResNet-18", "resnet34": "ResNet-34"}
FOREIGN = {"tiny-imagenet-200": "Tiny-ImageNet", "lsun": "LSUN", "svhn": "SVHN"}
DELTA = 0.9
SWEPT_PAIR = "cifar10/vgg16"


class RacTrunk(NamedTuple):
    """Table 1. The paper states k for the first row only; the rest follow from the added parameters."""

    error: float
    million_parameters: float
    layers: tuple[int, int]
    million_added: float
    k: int


class RacDecisions(NamedTuple):
    """Table 2, with OPS where the text gives it."""

    correct: float
    no_decision: float
    wrong: float
    fnr: float
    tnr: float
    early: float
    ops: float | None = None


class RacRobustness(NamedTuple):
    """Table 3."""

    zero_knowledge_tnr: float
    zero_knowledge_l2: float
    full_knowledge_tnr: float
    full_knowledge_l2: float
    foreign_tnrs: tuple[float, float, float]


class Compound(NamedTuple):
    """Tables I to IV."""

    weak_classes: int
    convolutions: int
    selected: int
    selected_gain: float
    selected_room: float
    efficiency: float
    gain: float
    room: float
    accuracy: float
    seconds: float
    time_increase: float


RAC_TRUNKS = {
    "cifar10/vgg16": RacTrunk(7.88, 33.6, (7, 8), 0.08, 64),
    "cifar10/resnet18": RacTrunk(5.76, 11.2, (12, 13), 0.33, 256),
    "cifar100/vgg16": RacTrunk(25.62, 34.0, (9, 10), 0.41, 128),
    "cifar100/resnet34": RacTrunk(24.56, 21.3, (31, 32), 0.82, 256),
    "tiny-imagenet-200/resnet18": RacTrunk(43.15, 11.3, (15, 16), 0.41, 64),
}
RAC_DECISIONS = {
    "cifar10/vgg16": RacDecisions(86.43, 9.09, 4.48, 6.00, 43.00, 88.55, 0.67),
    "cifar10/resnet18": RacDecisions(88.81, 7.99, 3.20, 5.76, 44.44, 74.58),
    "cifar100/vgg16": RacDecisions(68.6, 17.67, 13.73, 7.7, 46.4, 87.03, 0.88),
    "cifar100/resnet34": RacDecisions(66.78, 20.74, 12.48, 11.48, 49.19, 90.39),
    "tiny-imagenet-200/resnet18": RacDecisions(41.28, 42.26, 16.46, 27.39, 61.85, 95.24),
}
RAC_ROBUSTNESS = {
    "cifar10/vgg16": RacRobustness(38.42, 1.74, 57.35, 1.78, (44.25, 48.10, 63.96)),
    "cifar10/resnet18": RacRobustness(44.76, 1.38, 9.10, 1.32, (60.55, 68.46, 70.13)),
    "cifar100/vgg16": RacRobustness(37.39, 1.01, 28.39, 1.01, (43.03, 38.28, 38.02)),
    "cifar100/resnet34": RacRobustness(43.49, 0.79, 13.95, 0.73, (58.55, 60.30, 58.56)),
}
COMPOUND = {
    "cifar10/resnet18": Compound(2, 16, 2, 4.785, 7.527, 63.57, 1.04, 2.8, 95.32, 2.389, 9.04),
    "cifar10/vgg16": Compound(2, 13, 2, 4.012, 9.027, 44.44, 1.61, 4.14, 94.52, 2.354, 8.18),
    "cifar100/resnet18": Compound(25, 16, 7, 11.667, 66.667, 17.50, 0.29, 0.8, 66.14, 1.622, -1.03),
    "cifar100/vgg16": Compound(22, 13, 4, 7.104, 118.579, 6.00, 0.36, 2.17, 62.57, 2.381, -1.93),
    "tiny-imagenet-200/resnet18": Compound(36, 16, 3, 32.653, 53.061, 61.54, 0.10, 0.52, 68.44, 3.319, -0.19),
    "tiny-imagenet-200/vgg16": Compound(48, 13, 5, 36.765, 83.824, 43.86, 0.24, 1.14, 57.54, 2.127, 0.21),
    "mnist/resnet18": Compound(2, 16, 2, 0.135, 0.757, 17.78, 0.04, 0.45, 99.35, 1.830, 3.08),
    "mnist/vgg16": Compound(1, 13, 1, 0.561, 1.478, 37.93, 0.08, 0.29, 99.21, 1.766, 2.84),
}
PAIRS = list(dict.fromkeys([*RAC_TRUNKS, *COMPOUND]))
