"""Groups are measured: found under any naming scheme, not found in noise, and called what they are."""

import string
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from helpers import quick
from PIL import Image

from outheads import check, head_learner, image_dls, mask_dls, predict
from outheads.sources.groups import patients_of, with_groups
from outheads.sources.layouts import list_source
from outheads.sources.listing import Example, as_listing
from outheads.sources.options import Options


def partition(keys):
    return set(map(frozenset, pd.Series(keys).groupby(list(keys)).indices.values()))


def groups_of(names, labels, splits=None, columns=None, **options):
    """The groups of files that do not exist, so that only their names and labels can tell."""
    parts = {}
    for i, (name, label) in enumerate(zip(names, labels, strict=True)):
        row = {column: str(cells[i]) for column, cells in (columns or {}).items()}
        parts.setdefault(splits[i] if splits else "train", []).append(Example(Path(name), label, name, columns=row))
    return [e.group for e in with_groups(as_listing(parts), Options(**options)).examples]


def letters(rng, n):
    return "".join(rng.choice(list(string.ascii_lowercase), n))


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path)


@pytest.mark.parametrize("task", ["classes", "multilabel", "regression"])
@pytest.mark.parametrize("seed", range(12))
def test_a_code_is_found_wherever_it_stands_among_other_words(seed, task):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(30), rng.integers(1, 6, 30))
    codes = [[f"{p + 7:03}", letters(rng, 6), f"K{p}x", rng.bytes(4).hex()][seed % 4] for p in range(30)]
    others = [lambda: letters(rng, 9), lambda: str(rng.integers(4)), lambda: "scan", lambda: str(rng.integers(10**6))]
    before, after = ([others[k] for k in rng.integers(4, size=rng.integers(3))] for _ in range(2))
    mark = "_- /"[rng.integers(4)]
    names = [
        mark.join([*(w() for w in before), codes[p], *(w() for w in after), f"{i}.png"]) for i, p in enumerate(patients)
    ]
    kinds = {
        "classes": ["ill", "well"],
        "multilabel": ["", "a", "b", "a|b"],
        "regression": rng.normal(size=30).astype(str),
    }
    labels = rng.choice(kinds[task], 30)[patients].tolist()
    assert partition(groups_of(names, labels, task=task)) == partition(patients)


def test_names_and_columns_of_noise_are_seldom_groups():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        n = rng.integers(30, 200)
        names = [f"{rng.integers(n // 3)}_{rng.integers(8)}_{i}.png" for i in range(n)]
        columns = {name: rng.integers(size, size=n) for name, size in (("a", 7), ("b", n // 2))}
        alarms += any(groups_of(names, rng.choice(["ill", "well"], n, p=[0.2, 0.8]).tolist(), columns=columns))
    assert alarms <= 2


@pytest.mark.parametrize("name", ["{short}_{view}_{i}.png", "{view}_{k}_{i}.png", "{view}x/{label}/{i}.png"])
def test_what_repeats_the_class_makes_no_group(name):
    rng = np.random.default_rng(0)
    rows = [{"k": i % 3, "view": rng.integers(5, 10), "i": i} for i in range(150)]
    names = [name.format(**row, label=row["k"], short=["mel", "nv", "bcc"][row["k"]]) for row in rows]
    assert not any(groups_of(names, [str(row["k"]) for row in rows]))


def test_patients_are_found_when_only_the_ill_have_several_images():
    patients = [*np.repeat(range(10), 4), *range(10, 50)]
    names = [f"{p:03}_{100 + i}.png" for i, p in enumerate(patients)]
    assert partition(groups_of(names, ["ill" if p < 10 else "well" for p in patients])) == partition(patients)


@pytest.mark.parametrize("first", [0, 4])
def test_a_measured_group_in_two_splits_is_asked_about(first):
    rows = [(split, p, i) for split in ("train", "test") for p, i in np.ndindex(12, 4)]
    labels, splits = ["ab"[p % 2] for _, p, _ in rows], [split for split, *_ in rows]
    names = [f"{split}/{p}_{i + first * (split == 'test')}.png" for split, p, i in rows]
    with pytest.raises(ValueError, match="in both train and test.*numbers its own.*groups=False"):
        groups_of(names, labels, splits)
    assert not any(groups_of(names, labels, splits, groups=False))


def slides(root, n=14):
    """Tiles that look like their slide, with labels that say nothing of it."""
    rng, owners = np.random.default_rng(0), {}
    for p in range(n):
        tissue, code = rng.normal(128, 40, (6, 6)).repeat(4, 0).repeat(4, 1), letters(rng, 5)
        for i in range(4):
            owners[name := f"{root}/{'ab'[i % 2]}/{letters(rng, 7)}-{code}.png"] = p
            save(tissue + rng.normal(0, 25, (6, 6)).repeat(4, 0).repeat(4, 1), name)
    return owners


def test_every_entry_point_finds_the_groups_that_only_looks_show():
    owners = slides("data")
    truth = {frozenset(name for name in owners if owners[name] == p) for p in range(14)}

    def found(ids, groups):
        return {frozenset(ids[i] for i in rows) for rows in partition(groups)}

    dls = image_dls("data")
    cases = [case for dl in dls.loaders for case in dl.dataset.cases]
    assert found([case.id for case in cases], [case.group for case in cases]) == truth
    assert check("data").counts.loc["(groups)"].sum() == 14
    rows = quick("data", folds=2, per_class=None, heads=["trained"], seeds=1, epochs=1).predictions
    assert found(rows["id"].tolist(), rows["group"]) == truth
    assert predict(head_learner(dls, "small"), "data", per_patient=True)["images"].tolist() == [4] * 14


def test_slices_are_grouped_by_their_looks_too():
    owners = {Path(name).name: p for name, p in slides("slides").items()}
    for name in Path("slides").rglob("*.png"):
        save(np.array(Image.open(name)), f"data/images/{name.name}")
        save(np.eye(24), f"data/masks/{name.name}")
    train, valid = ({owners[Path(name).name] for name in dl.dataset.ids} for dl in mask_dls("data").loaders)
    assert len(train | valid) == 14 and not train & valid


@pytest.mark.parametrize("patient_id", ["", "ANONYMOUS", "Z1", "{i}"])
def test_studies_stand_in_for_patients_whose_ids_are_gone(patient_id):
    for i in range(24):
        data = pydicom.Dataset()
        data.SOPClassUID, data.PatientID = pydicom.uid.CTImageStorage, patient_id.format(i=i)
        data.StudyInstanceUID, data.SeriesInstanceUID = f"2.25.{i // 4}", f"2.25.9{i // 2}"
        data.set_pixel_data(np.zeros((8, 8), np.uint16), "MONOCHROME2", 12)
        Path("data", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        data.save_as(f"data/{'ab'[i % 2]}/{i}.dcm", enforce_file_format=True)
    listing = list_source("data")
    assert partition([e.group for e in listing.examples]) == partition(
        [int(e.image.stem) // 4 for e in listing.examples]
    )
    assert "6 studies, from DICOM's StudyInstanceUID" in listing.note


def table(**columns):
    rng = np.random.default_rng(0)
    for i in range(48):
        save(rng.integers(256, size=(8, 8)), f"data/{i}.png")
    rows = pd.DataFrame({"file": [f"{i}.png" for i in range(48)], "label": np.arange(48) // 2 % 2} | columns)
    rows.to_csv("data/labels.csv", index=False)
    return "data/labels.csv"


@pytest.mark.parametrize(
    ("column", "words"),
    [("lesion_id", "24 lesions"), ("MRN", "24 patients"), ("horse", "by group (the column 'horse')")],
)
def test_groups_are_called_what_they_are(column, words):
    source = table(**{column: np.arange(48) // 2})
    study = quick(source, folds=2, per_class=None, heads=["trained"], seeds=1, epochs=1)
    said = " ".join([study.methods, study.description, *study.evaluate().notes()])
    assert words in said and ("patient" in said) == (column == "MRN")


def test_identifiers_are_text():
    ids = np.repeat([f"{site}.{n}" for site in (1, 2) for n in range(1, 13)], 2)
    assert [e.group for e in list_source(table(patient_id=ids)).examples] == ids.tolist()


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("slide{p}_p{i}.png", {}),
        ("{n}.png", {"p_idx": "{i}", "slide_id": "{p}"}),
        ("{n}.png", {"pid": "{n}", "case_id": "{p}"}),
        ("{n}.png", {"patient_id": "anonymous", "lesion_id": "{p}"}),
        ("{n}.png", {"source_image": "S{p}"}),
    ],
)
def test_a_weak_name_does_not_overrule_the_measurement(name, columns):
    rows = [{"p": n // 5, "i": n % 5, "n": n} for n in range(100)]
    cells = {column: [form.format(**row) for row in rows] for column, form in columns.items()}
    found = groups_of([name.format(**row) for row in rows], ["ab"[row["p"] % 2] for row in rows], columns=cells)
    assert partition(found) == partition([row["p"] for row in rows])


@pytest.mark.parametrize("name", ["D{p} [x={i},y={j}]", "W{p}_{i}_{j}", "1{p:02}_{i}_t{j}"])
def test_tiles_with_masks_stay_with_their_slide(name):
    rng, owners = np.random.default_rng(0), {}
    for p, i, j in np.ndindex(6, 2, 2):
        owners[file := f"{name.format(p=p, i=i, j=j)}.png"] = p
        save(rng.integers(256, size=(8, 8)), f"data/images/{file}")
        save(np.eye(8), f"data/masks/{file}")
    train, valid = ({owners[Path(each).name] for each in dl.dataset.ids} for dl in mask_dls("data").loaders)
    assert len(train | valid) == 6 and not train & valid


def test_predict_finds_patients_or_asks():
    files = [Path(f"site{p % 4}/{p + 51:03}_{i}.png") for p, i in np.ndindex(20, 2)]
    assert partition(patients_of(files)) == partition(np.arange(40) // 2)
    with pytest.raises(ValueError, match="groups="):
        patients_of([Path(f"{p + 51:03}_{side}_{i}.png") for p in range(10) for side in "AB" for i in range(2)])
