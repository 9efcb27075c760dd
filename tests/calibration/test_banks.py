import torch

from rac_calibration.graph.trunk import Layer
from rac_calibration.parts.banks import train_banks
from rac_calibration.parts.features import FeatureFile, Tap


def test_each_class_learns_from_its_own_top_maps_alone(tmp_path):
    torch.manual_seed(0)
    labels = torch.arange(600) % 3
    maps = torch.randn(600, 6, 2, 2)
    maps[torch.arange(600), 2 * labels] += 3
    maps = 100 + 40 * maps  # training must not depend on the maps' scale
    features = FeatureFile(tmp_path / "maps", Tap(Layer(1, "maps", (6, 2, 2), cut=1, live=1, cost=0.5)))
    features.append(maps[:250])
    features.append(maps[250:])
    relevance = torch.tensor([[9, 0, 0, 0, 0, 1], [1, 0, 9, 0, 0, -20], [0, 1, 0, 0, 9, 0.0]])

    family = train_banks(features, labels, relevance, [1, 2])

    for index, chosen in enumerate([[[0], [2], [4]], [[0, 5], [0, 2], [1, 4]]]):
        bank = family.bank(index)
        assert [row.nonzero().flatten().tolist() for row in bank.weight.abs().sum((2, 3))] == chosen
        assert bank.trained_parameters == 3 * (4 * len(chosen[0]) + 1)
        assert (bank(maps).argmax(1) == labels).float().mean() > 0.98
        torch.testing.assert_close(bank(maps), family(maps)[:, index], atol=1e-4, rtol=1e-4)
