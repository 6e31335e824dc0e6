"""Folders and arrays as people have them."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import folders, tiny_net
from PIL import Image
from torch.testing import assert_close

from outheads import head_learner, image_dls
from outheads.data.corpus import read_folds
from outheads.data.demo import digits
from outheads.data.dls import for_backbone
from outheads.data.reader import Framing
from outheads.data.splits import Splittable, Splitting, draw_folds
from outheads.models.backbone import as_backbone
from outheads.sources.layouts import list_source

IMAGES, LABELS = digits()


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        (["a", "b"], [8, 2]),
        (["train", "bus"], [8, 2]),
        (["all/a", "all/b"], [8, 2]),
        (["a/day1", "b/day1"], [8, 2]),
        (["Train/a", "Train/b", "VAL/a"], [10, 5]),
        (["train/a", "train/b", "test/a", "test/b"], [8, 2, 10]),
        (["a", "b", "test/a"], [8, 2, 5]),
        (["train/a", "train/b", "validation/b", "test/a", "__MACOSX/a", "train/.ipynb_checkpoints"], [10, 5, 5]),
    ],
)
def test_folder_layouts(names, sizes):
    dls = image_dls(folders("data", names))
    assert [len(dl.dataset) for dl in dls.loaders] == sizes and dls.c == 2
    assert len(dls.train) >= 1, "fewer images than a batch must still train"
    assert all(e.label in Path(e.id).parts for dl in dls.loaders for e in dl.dataset.items)
    assert not any("test" in Path(name).parts for name in dls.train_ds.ids + dls.valid_ds.ids)


def test_nothing_is_written_into_the_data_folder():
    root = folders("data", ["a", "b"])
    before = sorted(root.rglob("*"))
    learn = head_learner(image_dls(root), tiny_net())
    learn.save("model")
    learn.export()
    assert sorted(root.rglob("*")) == before


def test_image_modes_read_as_they_look():
    root, grey = folders("data", ["a", "b"]), np.arange(64, dtype=np.uint8).reshape(8, 8) * 4 + 3
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    variants = {
        "grey.PNG": image,
        "rgba.png": image.convert("RGBA"),
        "palette ü.png": image.convert("P"),
        "cmyk.tif": image.convert("RGB").convert("CMYK"),
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 257),
        "float.tiff": Image.fromarray(grey.astype(np.float32) / 255),
    }
    for name, variant in variants.items():
        variant.save(root / "a" / name)
    image.rotate(90).save(root / "a" / "turned.png", exif=exif)
    sets = [dl.dataset for dl in image_dls(root).loaders]
    read = {Path(name).name: image for ds in sets for name, image in zip(ds.ids, ds.images, strict=True)}
    for name in [*variants, "turned.png"]:
        assert_close(read[name], torch.tensor(grey).expand(3, 8, 8), check_dtype=False, msg=name)


def test_every_broken_file_is_named_before_training():
    root = folders("data", ["a", "b"])
    Image.fromarray(np.random.randint(256, size=(64, 64, 3), dtype=np.uint8)).save("whole.jpg")
    (root / "a" / "cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:1500])
    (root / "b" / "empty.png").touch()
    with pytest.raises(ValueError, match="Cannot read 2") as error:
        image_dls(root)
    assert "cut.jpg" in str(error.value) and "empty.png" in str(error.value)


def test_files_that_are_left_out_are_mentioned():
    root = folders("data", ["train/a", "train/b", "test"])
    (root / "train" / "a" / "scan.xcf").touch()
    with pytest.warns(UserWarning) as caught:
        assert len(image_dls(root)) == 2
    text = " ".join(str(w.message) for w in caught)
    assert "scan.xcf" in text and "5 file(s) outside any class folder" in text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train", "test"], "no labelled images"),
        (["all"], "at least 2 classes"),
        (["train/a", "train/b", "test/B"], "'B', which has no training images"),
        (["train/a", "train/b", "val/a", "valid/a"], "two valid folders"),
    ],
)
@pytest.mark.filterwarnings("ignore:Left out")
def test_bad_layouts_are_explained(names, message):
    with pytest.raises(ValueError, match=message):
        image_dls(folders("data", names))


@pytest.mark.parametrize(
    "arrays",
    [
        lambda x, y: {"x_train": x[..., None].repeat(3, 3), "y_train": y},
        lambda x, y: {"x": x, "y": np.eye(10)[y]},
        lambda x, y: {"X": x[:, None].repeat(3, 1), "y": y.astype(float)},
        lambda x, y: {"train_images": x[..., None], "train_labels": y[:, None]},
        lambda x, y: {"images": x / 255, "labels": y.astype(str)},
        lambda x, y: {"x": x.astype(np.int64), "y": y, "classes": np.array(list("0123456789"))},
        lambda x, y: {"x": x.astype(np.uint16) * 257, "y": y},
    ],
)
def test_npz_layouts_give_the_same_data(arrays):
    x, y = IMAGES[:100], LABELS[:100]
    np.savez("data.npz", **arrays(x, y))
    clean, read = image_dls((x, y)).train_ds, image_dls("data.npz").train_ds
    assert_close(read.images, clean.images, check_dtype=False)
    assert torch.equal(read.labels, clean.labels)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES}, "Name them x_train"),
        ({"x": IMAGES, "y": np.array([{}] * len(IMAGES))}, "plain number or text arrays"),
        ({"x": IMAGES, "y": np.where(LABELS, LABELS, np.nan)}, "NaN"),
        ({"x": IMAGES, "y": np.eye(10)[LABELS] / 2}, "a 0 or 1 for each class"),
        ({"x": IMAGES.reshape(-1, 64), "y": LABELS}, "reshape them"),
        ({"x": IMAGES, "y": LABELS - 1, "classes": np.arange(10)}, "from 0 to 9"),
    ],
)
def test_bad_npz_files_are_explained(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        image_dls("data.npz")


@pytest.mark.filterwarnings("ignore:per_class")
def test_splits_are_seeded_stratified_and_disjoint():
    rng = random.Random(0)
    for seed in range(20):
        counts = [rng.randint(3, 60) for _ in range(rng.randint(2, 6))]
        labels = np.repeat(range(len(counts)), counts)
        members = [Splittable(i, str(i), label) for i, label in enumerate(labels)]
        [fold] = draw_folds(members, Splitting(seed=seed, need_test=True))
        assert [fold] == draw_folds(members, Splitting(seed=seed, need_test=True))
        assert sorted(i for part in fold for i in part) == list(range(len(labels)))
        for part, share in [(fold.test, 0.2), (fold.valid, 0.16)]:
            found = Counter(labels[part])
            assert all(found[k] and abs(found[k] - share * n) <= 1 for k, n in enumerate(counts))
        [few], [more] = (draw_folds(members, Splitting(seed=seed, need_test=True, per_class=n)) for n in (2, 5))
        assert set(few.train) <= set(more.train) <= set(fold.train)
        assert (few.valid, few.test) == (fold.valid, fold.test)


@pytest.mark.filterwarnings("ignore:The .* set has no image", "ignore:The split leaves", "ignore:The least populated")
@pytest.mark.parametrize("strata", [[None], ["a", "b", "c"]], ids=["no strata", "classes"])
def test_folds_test_everything_once_and_never_split_a_group(strata):
    rng = random.Random(0)
    for _ in range(20):
        groups, k = [f"p{rng.randrange(25)}" for _ in range(rng.randint(60, 120))], rng.randint(2, 5)
        members = [Splittable(i, str(i), rng.choice(strata), group) for i, group in enumerate(groups)]
        folds = draw_folds(members, Splitting(folds=k))
        assert sorted(i for fold in folds for i in fold.test) == list(range(len(groups))) and len(folds) == k
        for fold in folds:
            assert sum(len({groups[i] for i in part}) for part in fold) == len(set(groups))


def test_batches_depend_on_the_seed_alone():
    def epochs(seed):
        dls = image_dls((IMAGES[:100], LABELS[:100]), seed=seed)
        return [torch.cat([x for x, _ in dls.train]) for _ in range(2)]

    first, second = epochs(1)
    assert torch.equal(first, epochs(1)[0])
    assert not torch.equal(first, second) and not torch.equal(first, epochs(2)[0])


def test_new_files_are_prepared_like_the_training_files():
    dls = image_dls(folders("data", ["a", "b"]), size=6)
    assert_close(dls.test_dl(dls.valid_ds.ids, with_labels=True).one_batch(), dls.valid.one_batch())


def test_the_splits_and_the_fingerprint_that_studies_store_never_change():
    corpus, folds = read_folds(list_source((IMAGES[:100], LABELS[:100])), Framing((8, 8)), Splitting(need_test=True))
    assert (folds[0].valid[:6], folds[0].test[:6]) == ([0, 2, 12, 18, 26, 30], [4, 5, 8, 9, 13, 16])
    assert corpus.fingerprint(folds).startswith("171996eda7aa75c2")


def test_a_networks_framing_is_read_from_the_source():
    source, backbone = folders("data", ["a", "b"]), as_backbone("vit_tiny_patch16_224", pretrained=False)
    dls, direct = image_dls(source, recipe="sgd:size=4"), image_dls(source, size=224)
    framed = for_backbone(dls, backbone)
    assert torch.equal(framed.train_ds.images, direct.train_ds.images)
    Path(dls.train_ds.ids[0]).unlink()
    with pytest.raises(OSError, match="it is missing. Make the loaders anew"):
        for_backbone(dls, backbone)


def test_floats_a_little_over_one_keep_their_grey_levels():
    images = 1.01 * np.random.rand(10, 8, 8).astype("float32")
    assert len(image_dls((images, np.arange(10) % 2)).train_ds.images.unique()) > 200
