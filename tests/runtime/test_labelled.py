"""Each way of keeping labelled images gives the same images and labels."""

import csv
import gzip
import io
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rac_runtime import RacError
from rac_runtime.labelled import Table, read_labelled, splits_of
from tests.support import labelled_files

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
LABELS = np.array([2, 0, 1, 1, 0])
NAMES = ["zebra", "ant", "moth"]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def named(labelled):
    return [(path.name, labelled.classes[label]) for path, label in labelled.samples()]


def test_folders_as_people_keep_them(tmp_path):
    strays = ["Cat/._a.jpg", "Cat/Thumbs.db", ".ipynb_checkpoints/x.png", "__MACOSX/x.png", "notes.txt"]
    strays += [
        ".DS_Store",
        "Cat/.ipynb_checkpoints/a-checkpoint.jpg",
        "Cat/@eaDir/t.jpg",
        "__pycache__/m.pyc",
    ]
    touch(tmp_path, "Cat/a.JPG", "cafe\u0301/2024/b.png", *strays)
    (tmp_path / "Cat" / "loop").symlink_to(tmp_path / "Cat")
    found = labelled_files(tmp_path, ["dog", "caf\u00e9", "cat"])
    assert [(path.name, label) for path, label in found] == [("a.JPG", 2), ("b.png", 1)]
    assert len(read_labelled(tmp_path, []).classes) == 2


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.png"], "no class folders"),
        (["cat/a.txt"], "no images"),
        (["bird/a.png"], "bird names none of the model's classes"),
        (["val/cat/a.png", "Test/cat/a.png"], "no train split, only test, val"),
        (["train/a.png", "valid/b.png"], "splits with no class folders"),
        (["train/cat/a.png", "train/dog/a.png", "eval/cat/a.png"], "could be a split or a class"),
        (["train/cat/a.png", "val/cat/a.png", "valid/cat/a.png"], "both val and valid"),
        (["training_set/cat/a.png", "training_set/dog/a.png", "eval/cat/a.png"], "a split or a class"),
        (["cat/train/a.png", "cat/test/b.png", "dog/train/c.png"], r"holds splits \(test, train\)"),
    ],
)
def test_folders_that_cannot_be_labelled_are_refused(tmp_path, names, cause):
    touch(tmp_path, *names)
    with pytest.raises(RacError, match=cause):
        labelled_files(tmp_path, ["cat", "dog"])


def test_classes_sort_as_in_torchvision_and_a_train_may_be_one(tmp_path):
    touch(tmp_path, "b/x.png", "10/x.png", "9/x.png", "C/x.png", "train/steam/x.png")
    assert read_labelled(tmp_path, []).classes == ["10", "9", "C", "b", "train"]


def test_splits_above_class_folders(tmp_path):
    touch(tmp_path, "Training/a/1.png", "Training/b/2.png", "valid/b/3.png", "test/4.png", "docs/5.png")
    assert named(read_labelled(tmp_path, ["train"])) == [("1.png", "a"), ("2.png", "b")]
    assert [label for _, label in read_labelled(tmp_path, ["test", "val"]).samples(["a", "b"])] == [1]


def test_tiny_imagenet(tmp_path):
    touch(tmp_path, "train/n2/images/n2_0.JPEG", "train/n2/n2_boxes.txt", "train/n1/images/n1_0.JPEG")
    touch(tmp_path, "val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG", "wnids.txt")
    (tmp_path / "val/val_annotations.txt").write_text(
        "val_0.JPEG\tn2\t0\t32\t44\t62\nval_1.JPEG\tn1\t5\t5\t9\t9\n"
    )
    assert list(splits_of(tmp_path)) == ["train", "val"]
    assert named(read_labelled(tmp_path, ["train"])) == [("n1_0.JPEG", "n1"), ("n2_0.JPEG", "n2")]
    for folder in (tmp_path, tmp_path / "val"):
        assert named(read_labelled(folder, ["val"])) == [("val_0.JPEG", "n2"), ("val_1.JPEG", "n1")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,label\nimages/a.jpg,café\nimages/b.JPG,tea\n", "utf-8"),
        ("images/a.jpg,café\nimages/b.JPG,tea", "utf-8-sig"),
        ("sep=;\r\nFile;Class\r\nimages\\a.jpg;café\r\nimages\\b.JPG;tea\r\n;\r\n", "cp1252"),
        ("Drinks, 2026\t\n\nLabel\tImage Path\n café \ta.jpg\n\t\ntea\tb.JPG\n", "utf-16"),
        (',file,Class Name,width\r0,"a.jpg","café",640\r1,"b.JPG","tea",480\r', "utf-8"),
        ("a.jpg café\nb.JPG tea\n", "utf-8"),
        (",filename,drink\n0,a.jpg,café\n1,b.JPG,tea\n", "utf-8"),
        ("id,name,path,x,label\na,a.jpg,images/a.jpg,3,café\nb,b.JPG,images/b.JPG,5,tea", "utf-8"),
        ("name, label\na.jpg, café\nname, label\nb.JPG, tea\n", "utf-8"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text, encoding):
    touch(tmp_path, "images/a.jpg", "images/b.JPG")
    (tmp_path / "Labels.CSV").write_bytes(text.encode(encoding))
    expected = [(tmp_path / "images/a.jpg", 0), (tmp_path / "images/b.JPG", 1)]
    labelled = read_labelled(tmp_path / "Labels.CSV", [])
    assert (labelled.samples(), labelled.classes) == (expected, ["café", "tea"])


@given(
    st.lists(st.text("abé漢я ,;\"'=", min_size=1).map(lambda text: f"x{text}x"), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_labels_come_back_from_a_table(tmp_path_factory, labels, separator, encoding, header):
    folder, text = tmp_path_factory.getbasetemp() / "tables", io.StringIO()
    rows = [(f"{number}.png", label) for number, label in enumerate(labels)]
    touch(folder, *dict(rows))
    csv.writer(text, delimiter=separator).writerows([("path", "label")] * header + rows)
    (folder / "t.csv").write_bytes(text.getvalue().encode(encoding))
    assert named(read_labelled(folder / "t.csv", [])) == rows


def table(folder, *lines):
    touch(folder, "a.png", "b.png", "c.png")
    (folder / "t.csv").write_text("\n".join(lines))
    return folder / "t.csv"


def test_numbers_in_a_table_sort_by_value_and_may_be_a_model_s_outputs(tmp_path):
    labelled = read_labelled(table(tmp_path, "a.png;10", "b.png;2,0", "c.png;02"), [])
    assert labelled.classes == ["2", "10"]
    assert [label for _, label in labelled.samples(list("abcdefghijk"))] == [10, 2, 2]
    assert [label for _, label in labelled.samples(["1", "10", "2"])] == [1, 2, 2]


@pytest.mark.parametrize("labels", [("A", "a", "b"), ("1", "1,000", "10"), ("007", "7", "x")])
def test_labels_that_only_look_alike_stay_apart(tmp_path, labels):
    lines = (f"{name}.png;{label}" for name, label in zip("abc", labels, strict=True))
    assert read_labelled(table(tmp_path, *lines), []).classes == list(labels)


def test_fastai_s_flag_divides_a_table(tmp_path):
    path = table(tmp_path, "name,label,is_valid", "a.png,x,False", "b.png,y,True")
    assert named(read_labelled(path, ["val"])) == [("b.png", "y")]


def test_unmarked_arrays_beside_a_test_split_are_the_training_split(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        X=PIXELS,
        y=LABELS,
        X_test=PIXELS[:2],
        y_test=LABELS[:2],
        image_ids=LABELS,
        num_classes=3,
    )
    assert [len(read_labelled(tmp_path / "a.npz", [split]).images) for split in ("train", "test")] == [5, 2]


def test_a_table_with_splits_and_both_numbers_and_names(tmp_path):
    path = table(
        tmp_path,
        "file,label,class_name,set",
        "a.png,1,ant,train",
        "b.png,0,Zebra,Valid",
        "c.png,0,zebra,train",
    )
    labelled = read_labelled(path, ["train"])
    assert (labelled.classes, named(labelled)) == (["zebra", "ant"], [("a.png", "ant"), ("c.png", "zebra")])
    assert named(read_labelled(path, ["val"])) == [("b.png", "zebra")]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["file,breed,colour", "a.png,pug,tan"], "give --label-column .* breed, colour"),
        (["file,x,y,species", "a.png,3,4,pug"], "give --label-column"),
        (["file,group", "a.png,train", "b.png,test"], "give --label-column .* no labels"),
        (["a.png,b.png,cat"], "several columns .* name images .* --image-column"),
        (["id,twin,label", "a,b,cat", "b,c,dog"], r"name images \(id, twin\)"),
        (["file,label,split", "a.png,cat,train", "b.png,cat,eval"], "line 3 .* 'eval' .* --split-column"),
        (["file,label,phase", "a.png,cat,train", "b.png,cat,"], "line 3 .* the split '' in phase"),
        (["file,label,partition", "a.png,cat,0", "b.png,cat,2"], "line 2 .* '0' in partition"),
        (["file,label,note", "a.png,cat,", "b.png,cat,test"], "line 2 .* '' in note"),
        (["file,label,role", "a.png,cat,Training", "b.png,cat,PublicTest"], "line 3 .* in role"),
        (["file,label,is_val,is_test", "a.png,cat,1,1"], "line 2 .* two splits"),
        (["file,label,split", "a.png,cat,train", "a.png,cat,test"], "line 3 .* in test, .* in train"),
        (["c,bird", "a.png,cat"], "line 1 .* cannot be told from a header"),
        (["b,ant", "c,bird", "a.png,cat"], "line 1 .* cannot be told from a header"),
        (["x.dcm,cat", "a.png,cat"], "line 1 .* no image's file name"),
        (["a.png", "b.png,cat", "c.png,cat"], "line 1 .* no label"),
        (["file,label,place", "a.png,,Rome", "b.png,,Oslo"], "line 2 .* no label in label"),
        (["a.png,cat", "b.png,"], "line 2 .* no label"),
        (["a.png,cat", "a.png,dog"], "line 2 .* a second label"),
        (["file,label", 'a.png,"cat', "b.png,dog", "c.png,dog"], "line 2 .* opens a quote"),
        (["id,label,note", 'a,cat,"big', "b,dog,", 'c,dog,5"'], "line 2 .* opens a quote"),
        (["a.png,cat", 'b.png,"dog', *["c.png,dog"] * 20_000], "line 2 .* opens a quote"),
        (["file label", "a.png red coat", "b.png red shirt"], "line 2 .* 2 cells.* quotes"),
        (["a.png red coat", "b.png red shirt"], "give --label-column"),
        (["a.png red coat", "b.png hat", "c.png cap"], "line 1 .* 2 cells"),
        (["file,label", "a.png,coat", "b.png,coat, red"], "line 3 .* 2 cells"),
        (["file,cat,dog", "a.png,1,0", "b.png,1,1"], "line 3 .* marks cat, dog"),
        (["file,cat,dog", "a.png,1,0", "b.png,0,1", "c.png,0,0"], "line 4 .* marks no class"),
        (["x.png,cat"], "names x.png, .* --image-folder"),
        (["id,label", "x,cat"], "no column .* --image-folder"),
        ([], "no row with an image"),
    ],
)
def test_ambiguous_tables_name_their_cause(tmp_path, lines, cause):
    with pytest.raises(RacError, match=cause):
        read_labelled(table(tmp_path, *lines), [])


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("partition", ["train", "dev", "test"]),
        ("Phase", ["Training", "VAL", "testing"]),
        ("anything", ["train", "valid", "test"]),
        ("is_val,is_test", ["0,0", "1,0", "0,1"]),
        ("isTrain,isValid", ["TRUE,FALSE", "FALSE,TRUE", "FALSE,FALSE"]),
        ("train,val,test", ["1,0,0", "0,1,0", "0,0,1"]),
    ],
)
def test_a_column_that_looks_like_a_split_divides_the_rows(tmp_path, headings, cells):
    rows = (f"{name}.png,train,{cell}" for name, cell in zip("abc", cells, strict=True))
    found = splits_of(table(tmp_path, f"file,label,{headings}", *rows))
    assert {split: named(read()) for split, read in found.items()} == {
        "train": [("a.png", "train")],
        "val": [("b.png", "train")],
        "test": [("c.png", "train")],
    }


@pytest.mark.parametrize(
    "lines",
    [
        ["filename, zebra, train", "a.png, 1, 0", "b.png, 0, 1", "c.png, 1, 0"],
        ["image;zebra;unused;train", "a;1.0;0.0;0.0", "b;0.0;0.0;1.000e+00", "c;1.0;0.0;0.0"],
        [",id,zebra,train,is_test", "0,a,True,,0", "1,b,,True,0", "2,c,True,,0"],
    ],
)
def test_a_column_for_each_class_keeps_its_order(tmp_path, lines):
    labelled = read_labelled(table(tmp_path, *lines), ["train"])
    assert (labelled.classes, labelled.labels) == (["zebra", "train"], [0, 1, 0])


@pytest.mark.parametrize("folder", [".", "t", "images", "train_images", "data/jpeg 256"])
@pytest.mark.parametrize(
    "text",
    [
        "id_code,digit\n0,1\n1,1\nv2.1,0",
        "lesion_id,isic_id,target\nL,0,1\nM,1,1\nN,v2.1,0",
        "0 1\n1 1\nv2.1 0",
        "0.png,1\n1.JPG,1\nv2.1.png,0",
    ],
)
def test_images_are_found_in_any_folder_and_with_no_suffix(tmp_path, folder, text):
    files = [tmp_path / folder / name for name in ("0.png", "1.JPG", "v2.1.png")]
    touch(tmp_path, *files, "others/9.png")
    (tmp_path / "t.csv").write_text(text)
    assert read_labelled(tmp_path / "t.csv", []).samples() == list(zip(files, [1, 1, 0], strict=True))


def test_a_name_that_fits_two_files_is_never_guessed(tmp_path):
    touch(tmp_path, "photos/part1/a.jpg", "photos/part2/b.jpg", "masks/a.png", "masks/a.tif")
    (path := tmp_path / "t.csv").write_text("id,label\na,cat\nb,dog")
    with pytest.raises(RacError, match=r"a could be .*masks.* or "):
        read_labelled(path, [])
    labelled = read_labelled(Table(path, image_folder=tmp_path / "photos"), [])
    assert labelled.images == [tmp_path / "photos/part1/a.jpg", tmp_path / "photos/part2/b.jpg"]


def test_options_say_what_a_table_leaves_open(tmp_path):
    path = table(tmp_path, "left,right,breed,colour,phase", "a,b,pug,tan,pup", "b,c,lab,red,adult")
    chosen = Table(path, image_column="Right", label_column="4", split_column="none")
    assert named(read_labelled(chosen, [])) == [("b.png", "tan"), ("c.png", "red")]
    with pytest.raises(RacError, match="needs one column 'kind', and has left, right"):
        read_labelled(Table(path, image_column="left", label_column="kind"), [])


def test_whatever_is_not_used_is_named(tmp_path, caplog):
    lines = [
        "Cafés,,,",
        "file,label,fold,note",
        'a.png,thé,0,"two',
        'lines, here"',
        "gone,tea,1,",
        "b,tea,1,",
    ]
    table(tmp_path).write_bytes("\n".join(lines).encode("cp1252"))
    assert named(read_labelled(tmp_path / "t.csv", [])) == [("a.png", "thé"), ("b.png", "tea")]
    for said in ("read as windows-1252", "not for an image: line 1\n", "not used: fold, note"):
        assert said in caplog.text
    (left_out,) = (record.getMessage() for record in caplog.records if record.levelname == "ERROR")
    assert left_out.startswith("line 5") and "'gone'" in left_out


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Testing"),
        ("trainset", "Test Images"),
    ],
)
def test_split_folders_as_data_sets_name_them(tmp_path, train, test):
    touch(tmp_path, f"{train}/cat/a.png", f"{train}/dog/b.png", f"{test}/dog/c.png", "seg_pred/d.png")
    assert {split: named(read()) for split, read in splits_of(tmp_path).items()} == {
        "train": [("a.png", "cat"), ("b.png", "dog")],
        "test": [("c.png", "dog")],
    }


def test_classes_may_have_a_split_s_word_in_their_names(tmp_path):
    classes = ["bullet_train", "freight_train", "test_tube"]
    touch(tmp_path, *(f"{name}/2024/a.png" for name in classes))
    assert read_labelled(tmp_path, []).classes == classes


def written(folder, heading, row, cells="1100", files="{}.png", name="t.csv"):
    """Two cats and two dogs. `row` takes an image's stem, its label and its cell."""
    touch(folder, *(pattern.format(stem) for pattern in files.split() for stem in "abcd"))
    rows = map(row.format, "abcd", ["cat", "dog"] * 2, cells)
    (folder / name).write_text("\n".join([heading, *rows]))
    return folder / name


def stems(path):
    return {split: "".join(file.stem for file in read().images) for split, read in splits_of(path).items()}


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("istest", "1100", {"test": "ab", "train": "cd"}),
        ("is_training_img", "1100", {"train": "ab", "test": "cd"}),
        ("is_valid", ["1", "", "", "1"], {"val": "ad", "train": "bc"}),
    ],
)
def test_a_flag_headed_by_a_split_alone_divides_the_rows(tmp_path, heading, cells, expected):
    assert stems(written(tmp_path, f"file,label,{heading}", "{}.png,{},{}", cells)) == expected


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("test_passed", "1100"),
        ("has_train", "1100"),
        ("is_test_passed", "1100"),
        ("holdout", "1100"),
        ("test", ["x", "", "", "x"]),
        ("dataset", ["train", "train", "eval", "eval"]),
        ("folder", ["train2017", "val2017"] * 2),
    ],
)
def test_a_column_that_may_be_a_split_is_neither_used_nor_passed_over(tmp_path, heading, cells):
    path = written(tmp_path, f"file,label,{heading}", "{}.png,{},{}", cells)
    with pytest.raises(RacError, match=f"{heading}.*--split-column"):
        splits_of(path)
    assert stems(Table(path, split_column="none")) == {None: "abcd"}


def test_paths_under_split_folders_divide_the_rows_only_when_asked(tmp_path):
    cells = ["train", "train", "test", "test"]
    path = written(tmp_path, "file,label", "{2}/{0}.png,{1}", cells, "train/{}.png test/{}.png")
    with pytest.raises(RacError, match=r"folders named test: give --split-column 1 .* none"):
        splits_of(path)
    assert stems(Table(path, split_column="file")) == {"train": "ab", "test": "cd"}
    assert stems(Table(path, split_column="none")) == {None: "abcd"}


def test_a_class_s_folder_or_name_is_no_split(tmp_path):
    files = "val/train/{}.png val/bus/{}.png"
    path = written(tmp_path, "file,thing", "val/{2}/{0}.png,{2}", ["train", "bus"] * 2, files)
    assert stems(path) == {None: "abcd"}


@pytest.mark.parametrize(
    ("name", "rival"),
    [("val.csv", "val_images"), ("val.csv", "images/valid"), ("train_labels.csv", "train"), ("t.csv", "t")],
)
def test_two_folders_with_a_claim_to_a_table_are_never_guessed(tmp_path, name, rival):
    path = written(tmp_path, "file,label", "{}.png,{}", files=f"images/{{}}.png {rival}/{{}}.png", name=name)
    with pytest.raises(RacError, match=r"could be in .* --image-folder"):
        splits_of(path)
    assert read_labelled(Table(path, image_folder=tmp_path / rival), []).images[0].parent == tmp_path / rival


@pytest.mark.parametrize("folder", ["images", "train"])
def test_a_usual_folder_goes_before_an_unrelated_one(tmp_path, folder):
    files = f"{folder}/{{}}.png masks/{{}}.png test/{{}}.png"
    path = written(tmp_path, "file,label", "{}.png,{}", files=files, name="train.csv")
    assert read_labelled(path, []).images[0] == tmp_path / folder / "a.png"


@pytest.mark.parametrize(
    ("prefix", "folder"),
    [
        ("/data/upload/1/", "images"),
        ("/data/local-files/?d=images/", "images"),
        ("../input/pets/images/", "images"),
        ("C:\\Users\\me\\images\\", None),
    ],
)
def test_another_machine_s_folders_are_dropped(tmp_path, prefix, folder):
    path = written(tmp_path, "path,label", prefix + "{}.png,{}", files="images/{}.png masks/{}.png")
    labelled = read_labelled(Table(path, image_folder=folder and tmp_path / folder), [])
    assert labelled.images == [tmp_path / f"images/{stem}.png" for stem in "abcd"]


def test_a_missing_folder_is_not_replaced_by_another(tmp_path):
    with pytest.raises(RacError, match="--image-folder"):
        splits_of(written(tmp_path, "path,label", "/input/test/{}.png,{}", files="images/{}.png"))


@pytest.mark.parametrize("folder", [".", "images"])
@pytest.mark.parametrize("row", ["{0}.png,masks/{0}.png,{1}", "{0},masks/{0}.png,{1}"])
def test_columns_that_name_different_files_are_never_guessed(tmp_path, folder, row):
    path = written(tmp_path, "image,mask,label", row, files=folder + "/{}.png masks/{}.png")
    with pytest.raises(RacError, match=r"\(image, mask\): give --image-column"):
        splits_of(path)
    assert read_labelled(Table(path, image_column="image"), []).images[0] == tmp_path / folder / "a.png"


@pytest.mark.parametrize("missing", ["NA", "#N/A", "nan", "-1"])
@pytest.mark.parametrize("classes", [["1", "2", "10"], ["ant", "bee", "cat"]])
def test_a_missing_label_is_a_class_only_for_a_model_that_has_it(tmp_path, missing, classes):
    cells = [classes[1], classes[2], missing, classes[0]]
    labelled = read_labelled(written(tmp_path, "file,label", "{0}.png,{2}", cells), [])
    assert labelled.classes == classes
    for known in (None, classes):
        with pytest.raises(RacError, match=f"line 4 .* no label in label, only {missing}: .* --classes"):
            labelled.samples(known)
    assert [label for _, label in labelled.samples([missing, *classes])] == [2, 3, 0, 1]


def test_labels_that_only_look_missing_are_classes(tmp_path):
    path = written(tmp_path, "file,label", "{2}/{0}.png,{2}", ["NA", "EU"] * 2, "NA/{}.png EU/{}.png")
    assert named(read_labelled(path, []))[0] == ("a.png", "NA")
    assert read_labelled(tmp_path, []).classes == ["EU", "NA"]
    assert read_labelled(table(tmp_path, "a.png,-1", "b.png,1"), []).classes == ["-1", "1"]


def test_a_class_called_target_is_not_taken_for_the_labels(tmp_path):
    cells = ["1,0,0", "0,1,0", "0,0,1", "1,0,0"]
    path = written(tmp_path, "file,background,target,clutter", "{0}.png,{2}", cells)
    with pytest.raises(RacError, match="beside background, clutter: give --label-column"):
        splits_of(path)
    classes = ["background", "target", "clutter"]
    assert read_labelled(Table(path, label_column=classes), []).classes == classes
    assert read_labelled(Table(path, label_column="target"), []).labels == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("isic_id,dx", "{0},{2}"),
        ("Bild;Klasse", "{0};{2}"),
        (",0,1", "7,{0}.png,{2}"),
        ("0,1", "{0}.png,{2}"),
    ],
)
def test_an_unfamiliar_header_is_no_missing_image(tmp_path, caplog, heading, row):
    assert read_labelled(written(tmp_path, heading, row), []).labels == [1, 1, 0, 0]
    assert "ERROR" not in caplog.text


def test_a_first_row_with_a_label_is_no_header(tmp_path, caplog):
    assert stems(written(tmp_path, "gone,cat", "{},{}")) == {None: "abcd"}
    assert "there is no image 'gone'" in caplog.text


def test_a_bare_name_beside_its_absolute_path_is_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path, "name,path,label", f"{{0}}.png,{tmp_path}/{{0}}.png,{{1}}")
    assert stems("t.csv") == {None: "abcd"}


def test_other_folders_beside_plain_splits_are_no_splits(tmp_path):
    touch(tmp_path, *(f"{name}/cat/a.png" for name in ("train", "test", "train_masks", "val_masks")))
    assert list(splits_of(tmp_path)) == ["test", "train"]


def assert_holds(labelled, pixels, classes):
    np.testing.assert_array_equal(np.stack(labelled.images), pixels)
    assert [labelled.classes[label] for label in labelled.labels] == [classes[label] for label in LABELS]


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"images": PIXELS, "labels": LABELS, "classes": NAMES}, NAMES),
        ({"arr_0": PIXELS, "arr_1": LABELS.astype(float)}, "012"),
        ({"X": PIXELS, "Y": np.eye(3)[LABELS], "class_names": np.array(NAMES, "S")}, NAMES),
        ({"x_train": PIXELS, "y_train": LABELS[:, None], "x_test": PIXELS[:1], "y_test": LABELS[:1]}, "012"),
        ({"train_images": PIXELS, "train_labels": np.array(NAMES)[LABELS]}, NAMES),
    ],
)
def test_npz_files(tmp_path, arrays, classes):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert_holds(read_labelled(tmp_path / "a.npz", ["train"]), PIXELS, classes)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS / 255, "y": LABELS}, "must be uint8"),
        ({"x": PIXELS.transpose(0, 3, 1, 2), "y": LABELS}, "height, width, 3"),
        ({"x": PIXELS, "y": LABELS[1:]}, "one label for each"),
        ({"x": PIXELS, "y": LABELS - 1}, "positions from 0"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "Python objects"),
        ({"photos": PIXELS}, "and has photos"),
    ],
)
def test_npz_files_that_could_be_misread_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(RacError, match=cause):
        read_labelled(tmp_path / "a.npz", [])


PLANES = PIXELS.transpose(0, 3, 1, 2).reshape(5, -1)
GREY = PIXELS[..., 0]


def pickled(**fields):
    return pickle.dumps(fields, protocol=2)


def binary(*columns):
    return np.column_stack(columns).astype(np.uint8).tobytes()


def idx(array):
    return np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype(np.uint8).tobytes()


def mnist(folder, ending, pack):
    return {
        f"{folder}/{split}-{kind}{ending.format(array.ndim)}": pack(idx(array))
        for split in ("train", "t10k")
        for kind, array in (("images", GREY), ("labels", LABELS))
    }


CIFAR10_ROWS = {"test_batch": slice(5)} | {f"data_batch_{n + 1}": slice(n, n + 1) for n in range(5)}
LAYOUTS = [
    {
        f"cifar-10-batches-py/{n}": pickled(data=PLANES[r], labels=LABELS[r].tolist())
        for n, r in CIFAR10_ROWS.items()
    }
    | {"cifar-10-batches-py/batches.meta": pickled(label_names=NAMES), "cifar-10-python.tar.gz": b""},
    {name: pickled(data=PLANES, fine_labels=LABELS.tolist()) for name in ("train", "test")}
    | {"meta": pickled(fine_label_names=NAMES)},
    {f"{name}.bin": binary(LABELS[rows], PLANES[rows]) for name, rows in CIFAR10_ROWS.items()}
    | {"batches.meta.txt": b"zebra\nant\nmoth\n\n"},
    {f"cifar-100-binary/{name}.bin": binary(0 * LABELS, LABELS, PLANES) for name in ("train", "test")}
    | {"cifar-100-binary/fine_label_names.txt": b"zebra\nant\nmoth\n"},
    mnist(".", "-idx{}-ubyte.gz", gzip.compress),
    mnist(".", ".idx{}-ubyte", bytes),
    mnist("FashionMNIST/raw", "-idx{}-ubyte", bytes)
    | mnist("FashionMNIST/raw", "-idx{}-ubyte.gz", gzip.compress),
]


def write(root, files):
    touch(root, *files)
    for name, content in files.items():
        (root / name).write_bytes(content)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_the_standard_layouts_of_cifar_and_mnist(tmp_path, layout, split):
    write(tmp_path, LAYOUTS[layout])
    pixels, classes = (PIXELS, NAMES) if layout < 4 else (GREY[..., None].repeat(3, 3), "012")
    assert_holds(read_labelled(tmp_path, [split]), pixels, classes)


@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_truncated_standard_files_are_refused(tmp_path, layout):
    write(tmp_path, {name: content[:2000] for name, content in LAYOUTS[layout].items()})
    with pytest.raises(RacError, match=r"the train files .* are damaged"):
        read_labelled(tmp_path, ["train"])


def test_a_cifar_file_never_runs_code(tmp_path):
    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path, LAYOUTS[1] | {"train": pickled(data=Calls())})
    with pytest.raises(RacError, match="pickled code"):
        read_labelled(tmp_path, ["train"])
    assert not (tmp_path / "ran").exists()
