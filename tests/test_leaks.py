"""No patient and no picture is on both sides of a split that we make, and what we warn of reaches the verdict."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from helpers import IMAGES, LABELS, folders, quick
from PIL import Image, ImageEnhance
from scipy.ndimage import gaussian_filter

from outheads import Study, check, image_dls, mask_dls
from outheads.cli import main
from outheads.data.copies import near_copies, signature
from outheads.utils.links import components


def photo(rng, side=48):
    x = gaussian_filter(rng.random((side, side, 3)), (2, 2, 0))
    return Image.fromarray((200 * (x - x.min()) / np.ptp(x)).astype(np.uint8))


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def sides(dls, owner):
    return [{owner(Path(name)) for name in dl.dataset.ids} for dl in dls.loaders]


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return Image.open(file)


VERSIONS = {
    "the same": lambda image: image,
    "mirrored": lambda image: image.transpose(Image.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.rotate(90),
    "resized": lambda image: image.resize((70, 40)),
    "compressed": as_jpeg,
    "darker and grey": lambda image: ImageEnhance.Brightness(image).enhance(0.6).convert("L"),
}


@pytest.mark.parametrize("version", VERSIONS)
def test_copies_stay_together_whatever_they_are_called(version):
    rng = np.random.default_rng(0)
    for i in range(24):
        save(image := photo(rng), f"data/{'ab'[i % 2]}/{i}.png")
        save(VERSIONS[version](image), f"data/{'ab'[i % 2]}/{100 + i}.png")
    train, valid = sides(image_dls("data", size=8), lambda path: int(path.stem) % 100)
    assert (len(train), len(valid), train & valid) == (20, 4, set())


@pytest.mark.parametrize("name", ["{}_jpg.rf.{:032x}.jpg", "{}_aug{}.png", "{}_rot{}_hflip.png"])
def test_versions_are_known_by_name_however_they_look(name):
    rng = np.random.default_rng(0)
    for i in range(60):
        save(photo(rng), f"data/{'ab'[i // 3 % 2]}/{name.format(f'img{i // 3}', i)}")
    train, valid = sides(image_dls("data", size=8), lambda path: path.name.split("_")[0])
    assert (len(train), len(valid), train & valid) == (16, 4, set())


def test_look_alikes_are_not_copies_and_large_sets_are_searched_too():
    rng = np.random.default_rng(0)
    template = 20 * gaussian_filter(rng.random((1, 32, 32)), 2)  # they correlate at over 0.99
    images = [torch.tensor(template + gaussian_filter(rng.random((1, 32, 32)), 2)) for _ in range(2400)]
    images += [image.flip(1) + 1e-4 * torch.randn(1, 32, 32) for image in images[:100]]
    found = components(len(images), near_copies([signature(image) for image in images]))
    assert found == [*range(2400), *range(100)]


def test_folds_keep_together_the_patients_who_share_a_picture():
    rows, patients = np.r_[:120, 0, 50], np.r_[np.arange(120) // 4, 7, 20]
    study = quick(
        (IMAGES[rows], LABELS[rows] % 2, patients), folds=3, per_class=None, heads=["trained"], seeds=1, epochs=1
    )
    for sets in study.arms[0].folds:
        home = {group: k for k, ds in enumerate(sets) for group in ds.groups}
        assert home["0"] == home["7"] and home["12"] == home["20"]


def test_per_class_reads_only_what_it_uses_and_trains_on_no_copy_of_that(monkeypatch):
    rng, opened, open_image = np.random.default_rng(0), set(), Image.open
    for i in range(50):
        save(image := photo(rng, 16), f"data/{'ab'[i % 2]}/{i}.png")
        save(image, f"data/{'ab'[i % 2]}/{100 + i}.png")
    monkeypatch.setattr(Image, "open", lambda path, *args: opened.add(str(path)) or open_image(path, *args))
    train, valid = sides(image_dls("data", size=8, per_class=20), lambda path: int(path.stem) % 100)
    assert len(opened) == 60 and len(train) > 20 and not train & valid


@pytest.mark.parametrize("spell", ["{p}".format, "p{p}".format, "P-{p:03}".format], ids=["plain", "case", "zeros"])
@pytest.mark.filterwarnings("ignore:.*second spelling")
def test_a_patient_in_two_spellings_is_one(spell):
    groups = [f"P{i // 4}" if i % 2 and spell(p=1) != "1" else spell(p=i // 4) for i in range(80)]
    dls = image_dls((IMAGES[:80], np.arange(80) // 4 % 2, groups))
    train, valid = ({int(name[7:-1]) // 4 for name in dl.dataset.ids} for dl in dls.loaders)
    assert (len(train), len(valid), train & valid) == (16, 4, set())


@pytest.mark.parametrize(
    "name", ["person{p}_virus_{i}.png", "Patient {p}/{i}.png", "{p}_{side}.png", "90{p}{S}.png", "k{p}_visit{i}.png"]
)
def test_patients_are_found_in_names_despite_an_odd_one(name):
    rng, owners = np.random.default_rng(0), {"odd.png": -1}
    for p, i in np.ndindex(20, 2):
        path = Path("data", "ab"[p % 2], name.format(p=p + 10, i=i, side=["left", "right"][i], S="LR"[i]))
        save(photo(rng, 16), path)
        owners[str(path)] = p
    save(photo(rng, 16), "data/a/odd.png")
    with pytest.warns(UserWarning, match="name no .*odd.png"):
        train, valid = sides(image_dls("data"), lambda path: owners.get(str(path), -1))
    assert len(train | valid) == 21 and not train & valid
    assert not any(image_dls("data", groups=False).train_ds.groups)


@pytest.mark.parametrize("name", ["patient{c}_slice{i:02}.png", "ID{p:03}_frame{i}.png", "{c}x_phase{i}.png"])
def test_a_patients_scans_stay_together(name):
    rng, owners = np.random.default_rng(0), {}
    for p, i in [*np.ndindex(5, 4), (9, 0)]:
        file = name.format(p=p, c="ABCDE"[p], i=i) if p < 9 else "extra.png"
        save(photo(rng, 16), f"data/images/{file}")
        save(Image.fromarray(np.eye(16, dtype=np.uint8)), f"data/masks/{file}")
        owners[file] = p
    train, valid = sides(mask_dls("data"), lambda path: owners[path.name])
    assert len(train | valid) == 6 and not train & valid


def test_dicom_files_are_grouped_by_their_patient_id():
    for i in range(40):
        data = pydicom.Dataset()
        data.SOPClassUID, data.PatientID = pydicom.uid.ComputedRadiographyImageStorage, f"X{i % 10}"
        data.set_pixel_data(np.random.randint(4096, size=(8, 8), dtype=np.uint16), "MONOCHROME2", 12)
        Path("data", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        data.save_as(f"data/{'ab'[i % 2]}/{i}.dcm", enforce_file_format=True)
    train, valid = sides(image_dls("data"), lambda path: int(path.stem) % 10)
    assert (len(train), len(valid), train & valid) == (8, 2, set())


def test_a_guess_that_the_sources_splits_contradict_is_refused():
    rng = np.random.default_rng(0)
    for p, i in np.ndindex(12, 3):
        save(photo(rng, 16), f"data/{'test' if i == 2 else 'train'}/{'ab'[p % 2]}/patient{p}_{i}.png")
    with pytest.raises(ValueError, match="one patient is in both test and train.*--no-groups"):
        image_dls("data")
    assert len(image_dls("data", groups=False)[2].dataset) == 12


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.report
def test_warnings_are_stored_and_stand_in_the_verdict_and_the_report():
    root = folders("data", ["train/cat", "train/dog", "train/<fox>", "test/cat", "test/dog"])
    (root / "test/cat/0.png").write_bytes((root / "train/dog/1.png").read_bytes())
    quick(root, per_class=None, seeds=1, epochs=1, out="study")
    verdict, page = Study.open("study").verdict, Path("study/report.html").read_text(encoding="utf-8")
    for text in (
        "1 training image(s) are copies or near-copies",
        "conflicting labels",
        "The test set has no images of",
    ):
        assert text in verdict and text in page
    assert "<fox>" in verdict and "<fox>" not in page


def test_check_shows_what_was_understood(capsys):
    rng = np.random.default_rng(0)
    for i in range(20):
        save(photo(rng, 20 + i), f"data/images/{i}.png")
    save(Image.open("data/images/0.png").rotate(90), "data/images/1.png")
    save(Image.fromarray(rng.integers(4096, size=(30, 20), dtype=np.uint16)), "data/images/2.png")
    Path("data/images/3.png").write_bytes(b"")
    table = pd.DataFrame({"image": [f"{i}.png" for i in range(20)], "label": ["$a_{$", "<b>"] * 10})
    table.assign(patient=np.arange(20) // 2).to_csv("data/labels.csv", index=False)
    found = check("data")
    assert found.task == "classes" and found.counts.sum(axis=1).tolist() == [10, 9, 19, 10]
    assert found.sizes[["files", "height"]].to_numpy().tolist() == [[1, "30"], [18, "20 to 39"]]
    assert [Path(name).name for name in found.copies["id"]] == ["0.png", "1.png"] and found.copies["conflict"].all()
    assert any("3.png: it is empty" in text for text in found.warnings) and "<b>" not in found._repr_html_()
    assert main(["check", "data"]) == 0
    assert str(found) in capsys.readouterr().out and Image.open("outheads-check.png").width > 500
