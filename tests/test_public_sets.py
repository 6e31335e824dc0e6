"""Sets that are laid out as public ones are, and ordinary ones that must raise no alarm."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from outheads import check, head_learner, image_dls
from outheads.training.predict import predict

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(*names):
    for name in names:
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(list(name.encode())).integers(256, size=(8, 8), dtype=np.uint8)
        if path.suffix != ".dcm":
            Image.fromarray(pixels).save(path)
            continue
        data = pydicom.Dataset()
        data.SOPClassUID, data.PatientID = pydicom.uid.ComputedRadiographyImageStorage, path.stem[0]
        data.set_pixel_data(pixels, "MONOCHROME2", 8)
        data.save_as(path, enforce_file_format=True)


def table(name, **columns):
    pd.DataFrame(columns).to_csv(Path("data", name), index=False)


def owners(dls, owner):
    return [{owner[Path(name).relative_to("data").as_posix()] for name in dl.dataset.ids} for dl in dls.loaders]


@pytest.mark.parametrize(
    "name",
    [
        "{c}/SOB/adenosis/SOB_B_A_14-{p}AB/40X/SOB_B_A-14-{p}AB-40-00{i}.png",
        "{c}/CNV-{p}-{i}.png",
        "{c}/IM-{p}-0001-000{i}.png",
        "{c}/{p}_0000{i}.png",
        "{c}/{p}/{i}.png",
    ],
    ids=["BreakHis", "OCT", "chest X-ray", "GTSRB", "folders"],
)
def test_patients_that_have_only_a_code_stay_together(name):
    owner = {name.format(c="ab"[p % 2], p=22540 + p, i=i): p for p, i in np.ndindex(20, 3)}
    save(*owner)
    train, valid = owners(image_dls("data"), owner)
    assert (len(train), len(valid), train & valid) == (16, 4, set())


@pytest.mark.parametrize(
    "name",
    [
        "person_{c}/{i}.png",
        "class{c}/frame_{i}.png",
        "{c}/IMG_202103{k}_{i}.png",
        "{c}/2021-0{k}-01/{i}.png",
        "n0144076{c}/n0144076{c}_{i}.png",
        "{c}/batch_000{k}/{i}.png",
        "{c}/Albatross_{c}{i:03}_{k}.png",
    ],
)
def test_classes_dates_and_batches_are_no_patients(name):
    save(*(name.format(c=c, i=i, k=i % 4) for c, i in np.ndindex(3, 12)))
    dls = image_dls("data")
    assert (dls.c, any(dls.train_ds.groups)) == (3, False)


@pytest.mark.parametrize("name", ["{c}/2021-0{k}-0{c}/{i}.png", "{c}/n0144{c}76{k}/{i}.png"])
def test_days_and_inner_folders_with_one_class_each_are_kept_whole(name):
    save(*(name.format(c=c, i=i, k=i % 4) for c, i in np.ndindex(3, 12)))
    train, valid = ({Path(name).parent for name in dl.dataset.ids} for dl in image_dls("data", valid_pct=0.25).loaders)
    assert len(train | valid) == 12 and not train & valid
    assert not any(image_dls("data", groups=False).train_ds.groups)


def test_lesions_are_taken_from_a_table_of_metadata():
    owner = {f"input/ISIC_{i}.png": i // 3 for i in range(60)}
    save(*owner)
    names = [Path(name).stem for name in owner]
    table("Training_GroundTruth.csv", image=names, MEL=[1, 1, 1, 0, 0, 0] * 10, NV=[0, 0, 0, 1, 1, 1] * 10)
    table("Training_Metadata.csv", image=names, age=50, lesion_id=[f"BCN_{p}" for p in owner.values()])
    train, valid = owners(image_dls("data"), owner)
    assert (len(train), len(valid), train & valid) == (16, 4, set())


def test_an_id_that_fits_two_files():
    names = [f"ISIC_{i}" for i in range(20)]
    save(*(f"jpeg/{name}.png" for name in names))
    shutil.copytree("data/jpeg", "data/jpeg again")
    table("train.csv", image=names, target=[0, 1] * 10)
    assert len(image_dls("data").train_ds) == 16
    save(*(f"dicom/{name}.dcm" for name in names))
    with pytest.warns(UserWarning, match="both .png and .dcm"):
        assert {Path(name).suffix for name in image_dls("data").train_ds.ids} == {".png"}
    assert {Path(name).suffix for name in image_dls("data", images="data/dicom").train_ds.ids} == {".dcm"}


def test_patients_folders_never_stand_in_for_a_tables_classes():
    names = [f"train/patient{p:05}/view{i}.png" for p, i in np.ndindex(6, 4)]
    save(*names)
    table("train.csv", Path=names, Sex=["F", "F", "M"] * 8, Edema=[0, 1] * 12)
    with pytest.raises(ValueError, match="Name it with label_col"):
        image_dls("data")


def test_a_table_for_each_class_folder_only_describes_it():
    for name in ("COVID", "Normal"):
        save(*(f"{name}/{name}-{i}.png" for i in range(5)))
        table(f"{name}.metadata.csv", file=[f"{name}-{i}" for i in range(5)], format="PNG")
    assert list(image_dls("data").vocab) == ["COVID", "Normal"]


def test_tags_with_spaces_between_them_are_noticed():
    tags = ["haze primary", "clear primary", "clear primary water", "haze primary water", "cloudy", "haze water"] * 5
    save(*(f"{i}.png" for i in range(30)))
    table("train.csv", image=[f"{i}.png" for i in range(30)], tags=tags)
    with pytest.raises(ValueError, match='say task="multilabel"'):
        check("data")
    assert sorted(image_dls("data", task="multilabel").vocab) == ["clear", "cloudy", "haze", "primary", "water"]


@pytest.mark.parametrize(
    ("labels", "missing"),
    [(["a", *["a|b"] * 20, *["b"] * 3, *["a|c"] * 6], None), (np.linspace(0, 1, 30), None), (["a|b", "b"] * 15, "a")],
)
def test_a_split_is_said_to_lack_only_what_it_lacks(labels, missing):
    save(*(f"{i}.png" for i in range(30)))
    split = ["valid" if i in ((1, 3) if missing else (1, 29)) else "train" for i in range(30)]
    table("labels.csv", image=[f"{i}.png" for i in range(30)], label=labels, split=split)
    expected = [f"The validation set has no images of ['{missing}'], so its scores say nothing about them."]
    assert check("data").warnings == (expected if missing else [])


def test_check_says_why_nothing_is_left():
    save(*(f"{folder}/{i}.png" for folder in ("images", "more images") for i in range(20)))
    table("train.csv", image=[f"{i}.png" for i in range(20)], label=[0, 1] * 10)
    with pytest.raises(ValueError, match=r"(?s)add its folder to the cell.*and 10 more"):
        check("data")


@pytest.mark.parametrize(
    ("names", "expected"),
    [("A1.dcm A2.dcm B1.dcm", {"A": 2, "B": 1}), ("patient7/front.png patient7/side.png", {"patient7": 2})],
)
def test_even_one_patient_is_enough_to_predict_for(names, expected):
    save(*names.split())
    images = np.random.default_rng(0).integers(256, size=(10, 8, 8), dtype=np.uint8)
    learn = head_learner(image_dls((images, [0, 1] * 5)), "small")
    rows = predict(learn, ["data"], per_patient=True)
    assert dict(zip(rows["patient"], rows["images"], strict=True)) == expected


def test_a_masks_class_has_one_colour_throughout_the_sheet():
    save(*(f"images/{i}.png" for i in range(10)))
    Path("data/masks").mkdir()
    for i in range(10):
        Image.fromarray(np.eye(8, dtype=np.uint8) * np.uint8(1 + i % 2)).save(f"data/masks/{i}.png")
    masks = [ax.images[1] for ax in check("data", masks="data").plot().axes]
    [[background, first, second]] = {tuple(map(tuple, mask.to_rgba(np.arange(3)))) for mask in masks}
    assert background[3] == 0 and first != second


def test_a_code_for_each_small_class_is_no_patient():
    save(*(f"{'abcdefgh'[c]}/{5000 + c}_{i}.png" for c, i in np.ndindex(8, 5)))
    assert sorted(image_dls("data").valid_ds.labels.tolist()) == list(range(8))
