"""Runs the README's and the tutorial's commands and programs as they are written."""

import re
import runpy
import shlex
import shutil
import subprocess
from importlib.metadata import entry_points, metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from rac_runtime import Preprocessing
from rac_training.models import zoos
from rac_training.models.weights import load_weights, read_record
from tests.models import SmallNet
from tests.support import labelled_files, succeeds

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def follow(page):
    """Returns what each of our commands printed. The test run is itself `make` and `pip`'s work."""
    printed = {}
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
            continue
        for line in text.replace("\\\n", " ").splitlines():
            name, *arguments = shlex.split(line, comments=True)
            if name == "make":
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            elif name == "pip":
                extras = re.fullmatch(r"install \.\[(.+)\]", " ".join(arguments))[1].split(",")
                assert set(extras) <= set(metadata("rac-edge").get_all("Provides-Extra"))
            else:
                command = entry_points(group="console_scripts")[name].load()
                printed[name] = succeeds(command, *arguments).stdout
    return printed


def copy_photos(source, target, rows):
    for folder in source.iterdir():
        (target / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[rows]:
            shutil.copy(path, target / folder.name)


@pytest.fixture
def desk(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.open(data / "test/trouser/099.png").resize((90, 90)).save("photo.jpg")
    return tmp_path


def test_the_readme(desk, data, weights, monkeypatch):
    def small_in_place_of_the_hub_s(name, classes, channels, pretrained):
        model, pixels = SmallNet(), read_record(weights).preprocessing
        load_weights(model, weights)
        model.pretrained_cfg = {"input_size": (3, 16, 16), "mean": pixels.mean, "std": pixels.std}
        return model

    monkeypatch.setitem(zoos.ZOOS, "timm", small_in_place_of_the_hub_s)
    monkeypatch.setattr("rac_training.train.suits_channels_last", lambda _: False)  # this one calls view()
    copy_photos(data / "train", desk / "photos", slice(30))
    copy_photos(data / "test", desk / "test-photos", slice(5))
    printed = follow(ROOT / "README.md")
    assert '"class":"trouser"' in printed["rac-run"].replace(" ", "")
    assert "Speed-up" in printed["rac-bench"]
    assert all("<svg" in (desk / page).read_text("utf-8") for page in ("run/report.html", "report.html"))


def test_the_tutorial(desk, data, capsys):
    page = ROOT / "docs" / "tutorial.md"
    (desk / "model.py").write_text(blocks(page)[0][1])
    copy_photos(data / "train", desk / "photos/train", slice(25))
    copy_photos(data / "test", desk / "photos/val", slice(20))
    copy_photos(data / "test", desk / "photos/test", slice(20, 25))
    (desk / "other-things").mkdir()
    Image.radial_gradient("L").save(desk / "other-things/ring.png")

    torch.manual_seed(0)
    model, pixels = runpy.run_path("model.py")["build"](), Preprocessing(32, 32, (0.5,) * 3, (0.25,) * 3)
    files, labels = zip(*labelled_files(desk / "photos"), strict=True)
    images = (torch.tensor(np.stack(list(map(pixels.prepare, files)))).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for rows in torch.randint(len(labels), (80, 32)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), torch.tensor(labels)[rows]).backward()
        optimiser.step()
    torch.save(model.state_dict(), "model.pt")

    printed = follow(page)
    assert "at most 5% of images get no decision" in printed["rac-calibrate"]
    assert "strong noise" in printed["rac-stress"] and "other-things" in printed["rac-stress"]
    assert capsys.readouterr().out.splitlines()[-1] == "trouser"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
