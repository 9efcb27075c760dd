from rac_benchmarks import demo
from rac_runtime import Classifier
from tests.support import error_of, succeeds


def test_the_demo_does_the_whole_job(tmp_path, monkeypatch):
    write_images = demo.write_images
    monkeypatch.setattr(demo, "write_images", lambda folder: write_images(folder, per_class=100))
    output = succeeds(demo.main, "-o", tmp_path, "--epochs", 4).stdout
    assert "Speed-up" in output
    with Classifier(tmp_path / "bundle") as classifier:
        assert set(classifier.classes) == set(demo.CLASSES)


def test_the_embedded_data_is_small():
    assert demo.DATA.stat().st_size <= 3_000_000


def test_the_demo_keeps_out_of_other_folders(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "did not write it" in error_of(demo.main, "-o", tmp_path)
