"""Folders, exports and arrays, with the examples that each must give. Listing decodes nothing, so files are empty."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import folders
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

from outheads import image_dls
from outheads.data.corpus import choose_task
from outheads.sources import arrays
from outheads.sources.groups import patients_of
from outheads.sources.layouts import list_source
from outheads.sources.options import Options

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Left out .* of a type that is not read")
X = np.zeros((4, 8, 8), np.uint8)


def tree(names, texts=None, root="data"):
    for name, text in (dict.fromkeys(names.split(), "") | (texts or {})).items():
        path = Path(root, name.replace("~", " "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return Path(root)


def read(source, **options):
    """Each example as `file:label`, with `:split` unless it is for training."""
    examples = list_source(source, Options(**options)).examples
    return " ".join(sorted(f"{Path(e.id).stem}:{e.label}:{e.split}".removesuffix(":train") for e in examples))


def labels_and_task(source, **options):
    listing = list_source(source, Options(**options))
    return [e.label for e in listing.examples], choose_task(listing, options.get("task")).name


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a/1.png a/1_mask.png a/1_mask_1.png b/2.jpg b/mask_2.png b/2-seg.png", "1:a 2:b"),
        ("a/images/1.png a/masks/1.png b/images/2.png b/masks/2.png", "1:a 2:b"),
        ("a/1.png a/GT/1.png b/2_img.png b/2_label.png", "1:a 2_img:b"),
        ("images/a/1.png images/b/2.png masks/a/1.png masks/b/2.png", "1:a 2:b"),
        ("photo/1.png label/2.png logo/3.png", "1:photo 2:label 3:logo"),
        ("mask/1_mask.png bare/1.png", "1:bare 1_mask:mask"),
        ("README.md x/y/a/1.png x/y/b/2.png", "1:a 2:b"),
        ("x/train/a/1.png x/train/b/2.png x/test/a/3.png", "1:a 2:b 3:a:test"),
        ("train/images/a/1.png train/images/b/2.png val/images/a/3.png", "1:a 2:b 3:a:valid"),
        ("part1/a/1.png part1/b/2.png part2/a/3.png part2/c/4.png", "1:a 2:b 3:a 4:c"),
        ("a/train/1.png a/Test/2.png b/train/3.png b/val/4.png", "1:a 2:a:test 3:b 4:b:valid"),
        ("a/test/1.png b/test/2.png", "1:a 2:b"),
        ("air/plane/1.png land/train/2.png land/bus/3.png", "1:air 2:land 3:land"),
        ("a/p1/1.png a/p2/2.png b/p3/3.png b/p4/4.png", "1:a 2:a 3:b 4:b"),
        ("HER2+/1.png HER2-/2.png 1.5/3.png 15/4.png", "1:HER2+ 2:HER2- 3:1.5 4:15"),
        ("train/cat.0.jpg train/dog.1.jpg", "cat.0:cat dog.1:dog"),
    ],
)
def test_folders(names, expected):
    assert read(tree(names)) == expected


def test_folders_that_could_be_classes_at_either_level():
    root = tree("north/cat/1.png north/dog/2.png south/cat/3.png south/dog/4.png")
    with pytest.raises(ValueError, match=r"inner ones classes=\['cat', 'dog'\]"):
        read(root)
    assert read(root, classes=["cat", "dog"]) == "1:cat 2:dog 3:cat 4:dog"
    assert read(root, classes=["south", "north"]) == "1:north 2:north 3:south 4:south"


def test_a_table_means_the_photo_and_not_its_mask():
    root = tree("images/1.png masks/1.png", {"labels.csv": "file,label\n1.png,a"})
    assert [e.image for e in list_source(root).examples] == [root / "images/1.png"]


def test_images_with_masks_are_sent_to_mask_dls():
    with pytest.raises(ValueError, match="mask_dls"):
        read(tree("images/1.png masks/1.png"))


def test_one_spelling_across_splits_and_sources():
    root = tree("train/no~finding/1.png train/no~finding/2.png train/mass/3.png test/No_Finding/4.png")
    with pytest.warns(UserWarning, match="'No_Finding' as 'no finding'"):
        assert read(root) == "1:no finding 2:no finding 3:mass 4:no finding:test"
    with pytest.warns(UserWarning, match="'MASS' as 'mass'"):
        listing = list_source(root, Options(classes=["no finding", "mass"]), test=tree("MASS/5.png", root="other"))
    assert listing.splits["test"][0].label == "mass" and listing.classes == ["no finding", "mass"]
    pair = X[:2], ["Polish", "polish"]
    assert labels_and_task(pair, classes=pair[1]) == (pair[1], "classes")


def test_cvats_and_roboflows_folders():
    with pytest.warns(UserWarning, match="1 image.s. marked 'no_label'"):
        assert read(tree("a/1.png b/2.png no_label/3.png")) == "1:a 2:b"


def test_roboflows_tables():
    texts = {
        "train/_classes.csv": "filename, person, grade 2\n1.jpg, 1, 0\n2.jpg, 0, 1\n",
        "valid/_classes.csv": "filename, person\n1.jpg, 1\n",
    }
    root = tree("README.roboflow.txt train/1.jpg train/2.jpg valid/1.jpg", texts)
    assert read(root) == "1:person 1:person:valid 2:grade 2"
    tree("", {"valid/_classes.csv": "filename, person, grade 2\n1.jpg, 1, 1\n"})
    assert labels_and_task(root) == (["person", "grade 2", "person|grade 2"], "multilabel")


def test_hugging_faces_imagefolder():
    lines = '{"file_name": "x/1.png", "label": "a", "patient": 7}\n{"file_name": "x/2.png", "label": "b", "patient": 8}'
    texts = {"train/metadata.jsonl": lines, "test/metadata.csv": "file_name,label,patient\nx/1.png,b,9\n"}
    root = tree("train/x/1.png train/x/2.png test/x/1.png", texts)
    assert read(root) == "1:a 1:b:test 2:b"
    assert sorted(e.group for e in list_source(root).examples) == ["7", "8", "9"]
    assert read(root / "train") == "1:a 2:b"


def test_a_splits_table_is_not_passed_over_silently():
    root = tree("train/p1/1.png train/p2/2.png", {"train/metadata.csv": "file_name,label\np1/1.png,a\np2/2.png,b"})
    with pytest.warns(UserWarning, match="say label_col='label'"):
        assert read(root) == "1:p1 2:p2"
    assert read(root, label_col="label") == "1:a 2:b"


def test_label_studios_ratings():
    rows = [{"image": f"{i}.png", "stars": [{"rating": i}], "annotator": 1, "annotation_id": i} for i in (1, 2)]
    assert read(tree("1.png 2.png", {"export.json": rows})) == "1:1 2:2"


def test_kaggles_rows_of_pixels():
    pixels = pd.DataFrame(np.arange(128).reshape(2, 64)).add_prefix("pixel")
    root = tree(
        "", {"train.csv": pixels.assign(label=[7, 3]).to_csv(index=False), "test.csv": pixels.to_csv(index=False)}
    )
    with pytest.warns(UserWarning, match="(?s)Left out .*test.csv"):
        examples = list_source(root).examples
    assert [(e.label, e.image[1, 2], e.image.shape) for e in examples] == [("7", 10, (8, 8)), ("3", 74, (8, 8))]


def test_hugging_faces_parquet():
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["dark", "bright"]}}}}
    Path("hub/data").mkdir(parents=True)
    for split, labels in [("train", [0, 1, 1]), ("validation", [1, 0]), ("test", [-1])]:
        files = [io.BytesIO() for _ in labels]
        for file, label in zip(files, labels, strict=True):
            Image.new("L", (8, 8), 200 * abs(label)).save(file, "png")
        table = pa.table({"image": [{"bytes": file.getvalue(), "path": None} for file in files], "label": labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
        parquet.write_table(table, f"hub/data/{split}-00000-of-00001.parquet")
    with pytest.warns(UserWarning, match="(?s)Left out .*test-00000"):
        dls = image_dls("hub")
    found = [[(e.label, int(e.image.max())) for e in dl.dataset.items] for dl in dls.loaders]
    assert found == [[("dark", 0), ("bright", 200), ("bright", 200)], [("bright", 200), ("dark", 0)]]


ADDRESSES = ["/data/upload/3/0a1b2c3d-my_cat_1.png", "/data/local-files/?d=x/b%20c.png", "s3://bucket/x/3.png"]


@pytest.mark.parametrize("form", ["csv", "min", "full"])
@pytest.mark.parametrize("second", [["dog"], ["dog", "cat"]])
def test_label_studio(form, second):
    tasks, rows = [], []
    for i, (address, choices) in enumerate(zip(ADDRESSES, [["cat"], second, []], strict=True)):
        result = [{"from_name": "choice", "type": "choices", "value": {"choices": choices}}]
        annotations = [{"result": result, "was_cancelled": not choices}]
        tasks.append({"id": i, "data": {"image": address}, "annotations": annotations})
        answer = {"choices": choices} if len(choices) > 1 else "".join(choices)
        done = {"choice": answer, "annotator": 1, "annotation_id": i, "was_cancelled": False} if choices else {}
        rows.append({"image": address, "id": i} | done)
    text = pd.DataFrame(rows).map(lambda cell: json.dumps(cell) if isinstance(cell, dict) else cell).to_csv(index=False)
    texts = {"csv": {"export.csv": text}, "min": {"export.json": rows}, "full": {"export.json": tasks}}[form]
    with pytest.warns(UserWarning, match="1 image.s. that nobody has labelled"):
        assert read(tree("x/my~cat~(1).png x/b~c.png x/3.png", texts)) == f"b c:{'|'.join(second)} my cat (1):cat"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"train.txt": "x/1.png 0\nx/a b.png 1\n", "val.txt": "x/3.png 1\n"}, "1:0 3:1:valid a b:1"),
        ({"list.txt": "1.png big cat\n3.png dog\n"}, "1:big cat 3:dog"),
        ({"default.txt": "1.png 1\n3.png 0\n", "synsets.txt": "dog\nbig cat\n"}, "1:big cat 3:dog"),
        ({"default.txt": "1.png 1 2\n3.png 0\n", "synsets.txt": "a\nb\nc\n"}, "1:b|c 3:a"),
        ({"list.txt": "1.png 0 1 1\n3.png 0 0 0\n"}, "1:1|2 3:"),
    ],
)
def test_text_lists(texts, expected):
    assert read(tree("x/1.png x/a~b.png x/3.png", texts)) == expected


BOX = "<annotation><object><bndbox></bndbox></object></annotation>"
COCO = {"images": [], "annotations": [{"bbox": [0, 0, 1, 1]}], "categories": []}
DRAWN = [{"image": "1.png", "label": [{"x": 1, "rectanglelabels": ["cat"]}]}]


@pytest.mark.parametrize(
    ("names", "texts", "cause"),
    [
        ("train/images/1.png", {"train/labels/1.txt": "0 0.5 0.5 0.2 0.1"}, "YOLO"),
        ("images/train/1.png images/val/2.png", {"labels/train/1.txt": "3 0.5 0.5 1 1"}, "YOLO"),
        ("train/1.png", {"train/_annotations.coco.json": COCO}, "COCO"),
        ("train2017/1.png val2017/2.png", {"annotations/instances_val2017.json": COCO}, "COCO"),
        ("JPEGImages/1.png SegmentationClass/1.png", {"Annotations/1.xml": BOX}, "VOC"),
        ("1.png", {"boxes.csv": "filename,class,xmin\n1.png,a,0\n1.png,b,5\n"}, "boxes"),
        ("1.png", {"export.json": DRAWN}, "boxes"),
    ],
)
def test_detection_exports_are_refused(names, texts, cause):
    with pytest.raises(ValueError, match=f"{cause}.*object detection"):
        read(tree(names, texts))


def test_class_folders_win_over_what_lies_beside_them():
    texts = {"train/a/1.xml": BOX, "boxes.json": COCO, "train.txt": "train/a/1.png 0", "train/metadata.csv": "x,y\n1,2"}
    assert read(tree("train/a/1.png train/b/2.png", texts)) == "1:a 2:b"


@pytest.mark.parametrize(
    ("y", "labels", "task"),
    [
        (np.eye(3)[[2, 0, 1, 0]], ["2", "0", "1", "0"], "classes"),
        ([[1, 1], [0, 0], [0, 1], [1, 0]], ["0|1", "", "1", "0"], "multilabel"),
        ([["a", "b"], [], ["b"], ["c"]], ["a|b", "", "b", "c"], "multilabel"),
        (pd.DataFrame({"a": [1, 1, 0, 0], "b": [True, False, True, False]}), ["a|b", "a", "b", ""], "multilabel"),
        (["a, x", "a, y", "b, x", "b, y"], ["a, x", "a, y", "b, x", "b, y"], "classes"),
    ],
)
def test_labels_in_arrays(y, labels, task):
    assert labels_and_task((X, y)) == (labels, task)


def test_measurements_in_arrays_and_datasets():
    x, y = torch.rand(12, 1, 8, 8), torch.arange(12) / 4
    expected = [f"{i / 4:g}" for i in range(12)], "regression"
    assert labels_and_task((x, y)) == labels_and_task(TensorDataset(x, y[:, None])) == expected
    with pytest.warns(UserWarning, match='say task="regression"'):
        assert labels_and_task((x, 4 * y))[1] == "classes"


def test_flags_reach_the_network():
    x, y = (
        np.random.randint(256, size=(8, 8, 8), dtype=np.uint8),
        np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 0]]),
    )
    np.savez("chestmnist.npz", train_images=x[:4], train_labels=y, val_images=x[4:], val_labels=y)
    dataset = {"train": TensorDataset(torch.tensor(x[:4]), torch.tensor(y)), "valid": (x[4:], y)}
    for source in ("chestmnist.npz", dataset):
        dls = image_dls(source, classes=["z, y", "b", "a"])
        assert list(dls.vocab) == ["z, y", "b", "a"] and dls.valid.one_batch()[1].tolist() == y.tolist()


def test_only_a_person_gives_an_order():
    root = folders("data", ["high", "low"], n=1)
    for source in (root, ImageFolder(root), {"train": root}):
        assert not list_source(source).ordered
        listing = list_source(source, Options(classes=["low", "high"], task="grades"))
        assert listing.ordered and listing.classes == ["low", "high"]
    for classes, cause in [(["low"], r"lacks \['high'\]"), (["low", "high", "mid"], "'mid'"), (["low"] * 2, "twice")]:
        with pytest.raises(ValueError, match=cause):
            read(root, classes=classes)


def test_an_npz_is_measured_before_it_is_read(monkeypatch):
    with zipfile.ZipFile("vast.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (2**40, 8, 8)})
    with pytest.raises(ValueError, match="vast.npz: x.npy claims the shape"):
        read("vast.npz")
    np.savez_compressed("data.npz", x=X, y=range(4))
    monkeypatch.setattr(arrays, "MAX_NPZ_BYTES", 300)
    with pytest.raises(ValueError, match="over the limit"):
        read("data.npz")


def test_a_patient_is_one_group_across_splits_that_will_be_pooled():
    root = tree("train/a/p1_x.png train/a/p2_x.png train/b/p3_x.png test/a/p1_y.png")
    assert [e.group for e in list_source(root, keep_splits=False).examples] == ["p1", "p1", "p2", "p3"]
    with pytest.raises(ValueError, match="(?s)in both test and train.*'p1' has"):
        list_source(root)


def test_the_patients_of_new_images():
    files = [Path("new", name) for name in ("p7_front.png", "p7_side.png", "loose.png")]
    assert patients_of(files) == ["p7", "p7", str(files[2])]
    assert patients_of(files, r"/(\w)") == ["p", "p", "l"]
    with pytest.raises(ValueError, match="needs to know the patients"):
        patients_of([Path("a.png"), Path("b.png")])
