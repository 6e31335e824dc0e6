"""Zips, Datasets, DataLoaders and the named sets."""

import json
import pickle
import tarfile
import zipfile
from pathlib import Path
from shutil import make_archive
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from fastai.data.block import CategoryBlock
from fastai.data.external import URLs
from helpers import IMAGES, LABELS, block_dls, folders, quick
from scipy.io import savemat
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.transforms import RandomRotation, ToTensor

from outheads import RECIPES, image_dls
from outheads.formats.pictures import load_image
from outheads.sources import named, paths
from outheads.sources.layouts import list_source
from outheads.sources.options import Options


def assert_same(dls, other):
    assert list(dls.vocab) == list(other.vocab)
    for ours, theirs in zip(dls.loaders, other.loaders, strict=True):
        assert torch.equal(ours.dataset.images, theirs.dataset.images)
        assert torch.equal(ours.dataset.labels, theirs.dataset.labels)


def test_a_zip_reads_like_its_folder():
    root = folders("outer/data", ["train/é", "train/b", "TEST/b"])
    make_archive("data", "zip", "outer")
    assert_same(dls := image_dls("data.zip"), image_dls(root))
    assert dls[2].dataset.ids[0] == "data.zip/TEST/b/0.png"


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "/out.png", "C:\\out.png", "..\\out.png"])
def test_a_zip_never_writes_outside_its_folder(name, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(name.replace("/out", f"{scratch}/out") if name[0] == "/" else name, "")
    with pytest.raises(ValueError, match="bad.zip.*leads outside"):
        image_dls("bad.zip")
    assert not list(scratch.iterdir())


def test_large_and_broken_zips_are_refused(monkeypatch):
    make_archive("data", "zip", folders("data", ["a", "b"]))
    Path("cut.zip").write_bytes(Path("data.zip").read_bytes()[:-30])
    with pytest.raises(ValueError, match="Cannot unpack cut.zip"):
        image_dls("cut.zip")
    monkeypatch.setattr(paths, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(ValueError, match="the limit here is"):
        image_dls("data.zip")


def test_datasets_read_like_their_images():
    root = folders("data", ["a", "b"])
    with_tensors = torchvision.datasets.ImageFolder(root, ToTensor())
    for source in (torchvision.datasets.ImageFolder(root), with_tensors, DataLoader(Subset(with_tensors, range(10)))):
        assert_same(image_dls(source), image_dls(root))
    with pytest.warns(UserWarning, match="augments at random"):
        list_source(torchvision.datasets.ImageFolder(root, RandomRotation(90)))
    with pytest.raises(ValueError, match="a row with a 0 or 1 for each class"):
        image_dls(TensorDataset(torch.rand(4, 3, 8, 8), torch.rand(4, 5)))


def test_dataloaders_keep_their_split():
    x, y = IMAGES[:120], LABELS[:120]
    theirs, valid = block_dls(x, y, CategoryBlock), np.arange(120) % 4 == 0
    ours = image_dls(theirs)
    assert_same(ours, image_dls({"train": (x[~valid], y[~valid]), "val": (x[valid], y[valid])}))
    assert_same(image_dls(ours), ours)
    assert "30 test images" in quick(theirs, per_class=None, epochs=1, seeds=1).description


def test_copies_across_splits_are_mentioned():
    with pytest.warns(
        UserWarning, match=r"1 training image.*train:images\[39\], which is the same as test:images\[0\]"
    ):
        image_dls({"train": (IMAGES[:40], LABELS[:40]), "test": (IMAGES[39:60], LABELS[39:60])})


@pytest.fixture
def home(tmp_path, monkeypatch):
    """fastai's data folder, from which nothing can be downloaded, and where generated files pass for real."""

    def offline(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(named, "fastai_path", lambda _: tmp_path / "home")
    monkeypatch.setattr(named, "untar_data", offline)
    monkeypatch.setattr(named, "hf_hub_download", offline)
    for module in ("cifar", "stl10", "food101"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.download_and_extract_archive", offline)
        monkeypatch.setattr(
            f"torchvision.datasets.{module}.check_integrity", lambda p, _: Path(p).exists(), raising=False
        )
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def labelled(listing):
    return {split: [(e.image.name, e.label) for e in part] for split, part in listing.splits.items()}


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "stl10", "food101", "cub200", "cars196", "imagenette"])
def test_offline_the_error_says_so(name, home):
    with pytest.raises(ConnectionError, match=f"Could not download {name}.*offline"):
        image_dls(name)


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar(name, home):
    kind, x = getattr(torchvision.datasets, name.upper()), np.random.randint(256, size=(4, 3, 32, 32), dtype="uint8")
    (folder := home / kind.base_folder).mkdir()
    for file, _ in kind.train_list + kind.test_list:
        pixels = x if "test" in file else np.random.randint(256, size=x.shape, dtype="uint8")
        batch = {"data": pixels.reshape(4, -1), "labels" if name == "cifar10" else "fine_labels": [1, 0, 0, 1]}
        (folder / file).write_bytes(pickle.dumps(batch))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["ship", "bird"]}))
    dls = image_dls(name)
    test = dls[2].dataset
    assert np.array_equal(test.images, x) and [e.label for e in test.items] == ["bird", "ship", "ship", "bird"]
    assert dls.suggested == RECIPES[name]


def test_stl10(home):
    x = np.random.randint(256, size=(2, 3, 96, 96), dtype="uint8")
    (folder := home / "stl10_binary").mkdir()
    for part in ("train", "test", "unlabeled"):
        x.transpose(0, 1, 3, 2).tofile(folder / f"{part}_X.bin")  # column by column
        (folder / f"{part}_y.bin").write_bytes(bytes([2, 1]))
    (folder / "class_names.txt").write_text("airplane\nbird\n")
    first = list_source("stl10").splits["test"][0]
    assert np.array_equal(load_image(first.image), x[0]) and first.label == "bird"


def test_food101(home):
    for path in folders(home / "food-101", ["images/pho", "images/pie", "meta"], n=2).glob("images/*/*"):
        path.rename(path.with_suffix(".jpg"))
    for i, split in enumerate(("train", "test")):
        (home / "food-101/meta" / f"{split}.json").write_text(json.dumps({k: [f"{k}/{i}"] for k in ("pie", "pho")}))
    assert labelled(listing := list_source("food101"))["test"] == [("1.jpg", "pie"), ("1.jpg", "pho")]
    assert load_image(listing.splits["train"][0].image).shape == (3, 8, 8)


def served(monkeypatch, url, folder):
    """Make `folder` the content of fastai's archive at `url`, unpacked by fastai's own code."""
    from fastcore.xtras import untar_dir

    with tarfile.open(name := Path(url).name, "w:gz") as archive:
        for path in Path(folder).iterdir():
            archive.add(path, path.name)
    unpacked = untar_dir(Path(name), Path("home"), rename=True)
    monkeypatch.setattr(named, "untar_data", {url: unpacked}.get)


def test_cub200(home, monkeypatch):
    root = folders("archive/CUB_200_2011", ["images/001.Gull", "images/002.Wren"], n=2)
    Path("archive/attributes.txt").touch()
    (root / "images.txt").write_text("1 001.Gull/0.png\n2 001.Gull/1.png\n3 002.Wren/0.png\n4 002.Wren/1.png\n")
    (root / "train_test_split.txt").write_text("1 0\n2 1\n3 1\n4 0\n")
    served(monkeypatch, URLs.CUB_200_2011, "archive")
    assert labelled(list_source("cub200")) == {
        "train": [("1.png", "001.Gull"), ("0.png", "002.Wren")],
        "test": [("0.png", "001.Gull"), ("1.png", "002.Wren")],
    }


def test_cars196_reads_each_numbering_only_with_its_own_labels(home, monkeypatch):
    root, names = folders("cars", ["cars_train", "cars_test"], n=2), np.array(["Volvo", "Audi"], dtype=object)
    whole = np.array(
        [("car_ims/0.png", 1, 0), ("car_ims/1.png", 2, 1)], [("relative_im_path", "O"), ("class", "O"), ("test", "O")]
    )
    savemat(root / "cars_annos.mat", {"annotations": whole, "class_names": names})
    with pytest.raises(FileNotFoundError, match="It needs cars_meta.mat"):
        list_source("cars196", Options(images=root))
    (root / "devkit").mkdir()
    savemat(root / "devkit/cars_meta.mat", {"class_names": names})
    for name, k in [("devkit/cars_train_annos.mat", 2), ("cars_test_annos_withlabels.mat", 1)]:
        savemat(root / name, {"annotations": np.array([(k, "1.png")], [("class", "O"), ("fname", "O")])})
    assert labelled(list_source("cars196", Options(images=root))) == {
        "train": [("1.png", "Audi")],
        "test": [("1.png", "Volvo")],
    }
    folders(root, ["car_ims"], n=2)
    assert labelled(list_source("cars196", Options(images=root))) == {
        "train": [("0.png", "Volvo")],
        "test": [("1.png", "Audi")],
    }


def test_imagenette_and_imagenet(home, monkeypatch):
    root = folders("archive/imagenette2-320", ["train/n01", "train/n02", "val/n01"], n=3)
    (root / "noisy_imagenette.csv").write_text("path,noisy_labels_5,is_valid\ntrain/n01/0.png,n02,False\n")
    served(monkeypatch, URLs.IMAGENETTE_320, "archive")
    for dls in (image_dls("imagenette", size=7), image_dls("imagenet", images="archive", size=7)):
        assert dls.summary().to_dict("list") == {"train": [3, 3], "valid": [3, 0]} and dls.train_ds.reader.ten_crop
    with pytest.raises(ValueError, match="image-net.org"):
        image_dls("imagenet")


def classes_and_sizes(source, **kwargs):
    dls = image_dls(source, **kwargs)
    return list(dls.vocab), [len(dl.dataset) for dl in dls.loaders]


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("training_set", "test_set"), ("train", "test/test")],
)
def test_kaggles_split_folders_are_not_classes(train, test):
    root = folders("data", [f"{split}/{name}" for split in (train, test) for name in ("cat", "dog")])
    assert classes_and_sizes(root) == (["cat", "dog"], [8, 2, 10])


def test_a_test_tables_spare_column_is_not_the_label():
    folders("data", ["train_images", "test_images"], n=8)
    table = pd.DataFrame({"id": [f"{i}.png" for i in range(8)], "sex": list("ffffmmmm")})
    table.to_csv("data/test.csv", index=False)
    table.assign(cancer=[0, 1] * 4).to_csv("data/train.csv", index=False)
    with pytest.raises(ValueError, match="label_col"):
        image_dls("data")
    table.assign(target=list("+-") * 4).to_csv("data/train.csv", index=False)
    with pytest.warns(UserWarning, match="(?s)Left out.*test.csv"):
        assert classes_and_sizes("data") == (["+", "-"], [6, 2])


def test_a_shuffled_series_keeps_its_labels():
    files = sorted(folders("data", ["cat", "dog"]).glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]}).sample(frac=1)[1:]
    examples = list_source((table["path"], table["label"])).splits["train"]
    assert [e.image.parent.name for e in examples] == [e.label for e in examples]
    with pytest.raises(ValueError, match="missing"):
        list_source((table["path"], table["label"].where(table["label"] == "cat")))


def test_a_samplers_subset_is_respected():
    data = torch.utils.data.TensorDataset(torch.rand(40, 3, 8, 8), torch.arange(40) % 2)
    loader = torch.utils.data.DataLoader(data, sampler=torch.utils.data.SubsetRandomSampler(range(30)))
    assert sum(classes_and_sizes(loader)[1]) == 30
