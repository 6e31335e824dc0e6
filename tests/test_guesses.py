"""What is guessed about a source is right, or the source is refused with a cure that works. Files are empty."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from outheads.data.corpus import choose_task
from outheads.sources.layouts import list_source
from outheads.sources.options import Options
from outheads.sources.scans import Paired

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
N = 36
ROWS = np.arange(N)


def touch(names, root="data"):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return Path(root)


def table(root="data", name="labels.csv", start=0, **columns):
    files = [f"{start + i}.png" for i in ROWS]
    pd.DataFrame({"file": files} | columns).to_csv(touch(files, root) / name, index=False)
    return Path(root)


def listed(source, test=None, **options):
    return list_source(source, Options(**options), test=test)


def partition(keys):
    """The sets of positions that share a key."""
    return {frozenset(i for i, other in enumerate(keys) if other == key) for key in keys}


def assert_grouped(listing, owners, root="data"):
    truth = [owners[e.image.relative_to(root).as_posix()] for e in listing.examples]
    assert len(truth) == len(owners) and partition([e.group for e in listing.examples]) == partition(truth)


@pytest.mark.parametrize(
    "name",
    [
        "{code}_{word}.png",
        "{code}-{i}-{word}.png",
        "K{p:02}x7_{word}_2019030{i}.png",
        "TCGA_CS_{code}_1996090{i}_{word}.png",
        "2021010{i}_77{code}_{word}.png",
        "patient{p}{word}.png",
        "{code} {word} (copy).png",
    ],
)
@pytest.mark.parametrize("rare", [0, 1, 2])
def test_patients_are_found_whatever_follows_them_and_however_rare_a_class_is(name, rare):
    owners = {}
    for p, i in np.ndindex(14 + rare, 3):
        file = name.format(p=p, i=i, code=4100 + 7 * p, word=["front", "back", "oblique"][i])
        owners[f"{'ab'[p % 2] if p < 14 else 'rare'}/{file}"] = p
    assert_grouped(listed(touch(owners)), owners)


def test_each_class_may_name_its_patients_in_its_own_way():
    forms = {"a": "patient{p}_{s}.png", "b": "9{p}_{s}.png", "c": "IM-50{p:02}-000{i}.png"}
    owners = {
        f"{label}/{form.format(p=p, i=i, s=['left', 'right'][i])}": (label, p)
        for label, form in forms.items()
        for p, i in np.ndindex(7, 2)
    }
    assert_grouped(listed(touch(owners)), owners)


def test_a_patient_with_images_in_two_classes_is_one():
    classes = {(p, i): ("CNV", "DME")[(p + (p < 3 and i == 0)) % 2] for p, i in np.ndindex(14, 4)}
    owners = {f"{c}/{c}-{7000000 + p}-{i}.png": p for (p, i), c in classes.items()}
    assert_grouped(listed(touch(owners)), owners)


@pytest.mark.parametrize(
    "name", ["{i:04}_{c}.png", "{i:04}_{split}_rgb.png", "{c}_x{i:04}_y{k:04}.png", "{i:04}_jpg.rf.{c}{split}.png"]
)
def test_running_numbers_are_no_patients(name):
    places = [(split, c) for split in ("train", "test") for c in ("cat", "dog")]
    names = [f"{s}/{c}/{name.format(i=i, k=i % 2, c=c, split=s)}" for s, c in places for i in range(12)]
    assert {e.group for e in listed(touch(names)).examples} == {None}


@pytest.mark.parametrize("name", ["subject{p}_{i}.png", "{p}_{side}.png"])
def test_a_named_patient_on_both_sides_is_refused(name):
    files = [(i, f"{'ab'[p % 2]}/{name.format(p=p, i=i, side=['left', 'right'][i])}") for p, i in np.ndindex(8, 2)]
    root = touch(f"{['train', 'test'][i]}/{file}" for i, file in files)
    for source, test in [
        (root, None),
        (root / "train", root / "test"),
        ({s: root / s for s in ("train", "test")}, None),
    ]:
        with pytest.raises(ValueError, match="in both .*groups=False"):
            listed(source, test)
        assert len(listed(source, test, groups=False).examples) == 16
    assert len({e.group for e in list_source(root, keep_splits=False).examples}) == 8


def test_one_patient_for_each_class_is_refused():
    root = touch(f"{'abc'[p]}/patient{p}_{i}.png" for p, i in np.ndindex(3, 4))
    with pytest.raises(ValueError, match="only 3 patients.*groups=False"):
        listed(root)
    assert listed(root, groups=False).classes == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["animal_id", "Group", "specimen", "cage_id", "videoName"])
def test_a_column_with_a_weaker_name_is_kept_together(name):
    root = table(label=ROWS % 2, scanner_id=ROWS % 3, **{name: ROWS // 4})
    assert partition([e.group for e in listed(root).examples]) == partition(ROWS // 4)
    assert {e.group for e in listed(root, groups=False).examples} == {None}
    with pytest.raises(ValueError, match=f"the column '{name}', one .* is in both"):
        listed(table(label=ROWS % 2, split=["train", "test"] * 18, **{name: ROWS // 4}))


def test_the_column_that_holds_the_others_is_the_patient():
    listing = listed(table(label=ROWS % 2, specimen=ROWS // 2, animal_id=ROWS // 6))
    assert partition([e.group for e in listing.examples]) == partition(ROWS // 6)


def test_ordinary_columns_raise_no_question():
    kinds = ["cat", "dog", "fox"] * 12
    root = table(
        label=ROWS % 3, animal=kinds, age=20 + ROWS // 2, sex=["F", "M"] * 18, age_group=ROWS % 5, id=ROWS + 99
    )
    assert {e.group for e in listed(root).examples} == {None}


PEOPLE = ROWS // 3
NAMES = np.array([f"{first} {last}" for first in ("Ann", "Bo", "Cy") for last in ("Bell", "Cole", "Dunn", "Eck")])


def named_table(name, **columns):
    files = [name.format(i=i, person=i // 6, pair=i // 2) for i in ROWS]
    pd.DataFrame({"file": files, "label": ROWS // 6 % 2} | columns).to_csv(touch(files) / "labels.csv", index=False)
    return Path("data")


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("{i}.png", {"slide_id": ROWS // 2, "animal_id": ROWS // 6}),
        ("{i}.png", {"lesion_id": ROWS, "animal_id": ROWS // 6}),
        ("patient{person}_{i}.png", {"study_id": ROWS // 2}),
        ("clip{pair}_frame{i}.png", {"case_id": ROWS // 6}),
        ("mouse{person:02}_{i}.png", {}),
        ("{i}.png", {"patient_id": ROWS // 6, "scanner_id": ROWS % 7}),
    ],
)
def test_the_coarsest_guess_is_the_patient(name, columns):
    assert partition([e.group for e in listed(named_table(name, **columns)).examples]) == partition(ROWS // 6)


@pytest.mark.parametrize(("name", "columns"), [("clip{pair}_frame{i}.png", {}), ("{i}.png", {"slide_id": ROWS // 2})])
def test_a_narrow_group_does_not_hide_a_wider_one(name, columns):
    listing = listed(named_table(name, dog=ROWS // 6, **columns))
    assert partition([e.group for e in listing.examples]) == partition(ROWS // 6)


@pytest.mark.parametrize(
    "name", ["Name", "surname", "patient_last_name", "nhs_number", "hospital_no", "eid", "RID", "ear_tag"]
)
def test_names_and_numbers_with_one_label_each_are_groups(name):
    listing = listed(table(label=PEOPLE % 2, **{name: NAMES[PEOPLE] if "name" in name.lower() else 40 + PEOPLE}))
    assert partition([e.group for e in listing.examples]) == partition(PEOPLE)
    assert f"12 groups, from the column {name!r}" in listing.note


def test_many_folders_within_the_classes_are_groups():
    owners = {f"{'ab'[p % 2]}/{NAMES[p]}/{i}.png": p for i, p in enumerate(PEOPLE)}
    assert_grouped(listed(touch(owners)), owners)


@pytest.mark.parametrize(
    "columns",
    [
        {"age": 40 + PEOPLE, "thickness": PEOPLE / 7, "height": 150 + PEOPLE},
        {"hospital": NAMES[PEOPLE % 8], "subclass_id": PEOPLE},
        {"site_id": ROWS % 3, "fold_id": ROWS % 5},
        {"scan": np.resize(["CT", "MR", "PET"], N), "group": np.resize(["sham", "low", "high"], N)},
        {"plant": np.resize(["tomato", "potato", "corn", "grape", "apple", "pepper", "rice"], N)},
        {"subject": np.resize(["indoor", "outdoor"], N)},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_kinds_and_measurements_are_no_patients(columns):
    assert {e.group for e in listed(table(label=PEOPLE % 2, **columns)).examples} == {None}


@pytest.mark.parametrize(
    "name",
    ["{c}_{i}.png", "{c[0]}_{i}.png", "id_{i}.png", "{c}_cells_phase_{i}.png", "{size}px-{i}.png", "{size}x_{i}.png"],
)
def test_counts_and_sizes_are_no_patients(name):
    places = [(split, c) for split in ("train", "test") for c in ("person", "mouse", "car")]
    names = [f"{s}/{c}/{name.format(c=c, i=i, size=100 * (1 + i // 2))}" for s, c in places for i in range(14)]
    assert {e.group for e in listed(touch(names)).examples} == {None}


@pytest.mark.parametrize("name", ["p{p}.png", "patient_{p}.png"])
def test_a_patient_may_have_one_image_in_each_class(name):
    owners = {f"{c}/{name.format(p=p)}": p for c in ("pre", "after") for p in range(8)}
    assert_grouped(listed(touch(owners)), owners)


FINDINGS = {"Ulcer": ROWS % 2, "Rash": ROWS // 2 % 2, "Scar": ROWS // 4 % 2}


@pytest.mark.parametrize("kept", [["Ulcer", "Scar"], ["Rash"]])
def test_a_label_without_a_column_is_not_absent(kept):
    fewer = {name: FINDINGS[name] for name in kept}
    home, away = table("home", **FINDINGS), table("away", **fewer)
    table("both", "train.csv", **FINDINGS), table("both", "test.csv", start=N, **fewer)
    table("apart/train", "metadata.csv", **FINDINGS), table("apart/test", "metadata.csv", **fewer)
    images = np.zeros((N, 8, 8))
    arrays = (images, pd.DataFrame(FINDINGS)), (images, pd.DataFrame(fewer))
    for source, test in [(home, away), ({"train": home, "test": away}, None), ("both", None), ("apart", None), arrays]:
        with pytest.raises(ValueError, match="no column for the label|columns is empty or missing"):
            listed(source, test)


def test_flags_are_matched_by_name_in_any_words():
    words = {name: np.where(FINDINGS[name], "Yes", "no") for name in reversed(FINDINGS)}
    table("data", "train.csv", **FINDINGS), table("data", "test.csv", start=N, **words)
    for part in listed("data").splits.values():
        found = [set(str(e.label).split("|")) - {""} for e in part]
        assert found == [{name for name in FINDINGS if FINDINGS[name][i]} for i in ROWS]


def test_an_empty_flag_is_a_no_only_where_nothing_else_is():
    ticks = {name: np.where(flags, "1", "") for name, flags in FINDINGS.items()}
    assert [e.label for e in listed(table(**ticks)).examples[:4]] == ["", "Ulcer", "Rash", "Ulcer|Rash"]
    with pytest.raises(ValueError, match="Cannot read 20 of the rows"):
        listed(table(**FINDINGS | {"Scar": ticks["Scar"]}))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"Diagnosis": "", "site": ["arm", "leg"] * 18}, "'Diagnosis' is empty"),
        ({"target": "", **FINDINGS}, "'target' is empty"),
        ({"histology": ["mole", "wart", "cyst"] * 12, **FINDINGS}, r"one of \['histology'\]"),
        ({"thickness": ROWS / 7, **FINDINGS}, r"one of \['thickness'\]"),
        ({"education_level": ROWS % 3, "outcome": ["good", "poor"] * 18}, "'outcome'"),
    ],
)
def test_no_other_column_stands_in_for_the_labels(columns, cause):
    with pytest.raises(ValueError, match=f"{cause}.*label_col"):
        listed(table(**columns))


@pytest.mark.parametrize("labels", [[-1, 0, 1], [-9, 1, 2, 3]])
def test_a_placeholder_is_no_class_unless_it_is_listed(labels):
    column = np.resize(labels, N)
    for source in (table(label=column), (np.zeros((N, 8, 8)), column)):
        with pytest.raises(ValueError, match=f"{labels[0]} is the only negative"):
            listed(source)
        assert listed(source, classes=labels).classes == list(map(str, labels))
    assert listed(table(label=np.resize([-2, -1, 0, 1], N))).classes == ["-2", "-1", "0", "1"]


def test_whole_numbers_are_measurements_or_classes():
    def task(name, values, **options):
        return choose_task(listed(table(**{name: values}), **options), options.get("task")).name

    scattered = 30 + 5 * (ROWS % 12)
    assert task("BoneAge", scattered) == task("cell_count", ROWS % 12) == "regression"
    assert task("species", scattered) == task("y", ROWS % 12) == task("age", scattered, task="classes") == "classes"
    with pytest.raises(ValueError, match='task="regression"'):
        task("y", scattered)


@pytest.mark.parametrize(("folder", "both"), [("Subject {p}", False), ("P{p:03}", True), ("102{p:02}", True)])
def test_patients_folders_may_hold_the_classes(folder, both):
    owners = {f"{folder.format(p=p)}/{(p + i * both) % 2}/{i}.png": p for p, i in np.ndindex(8, 2)}
    listing = listed(touch(owners))
    assert_grouped(listing, owners)
    assert all(e.label == e.image.parent.name for e in listing.examples)


def test_patients_folders_alone_are_no_classes():
    root = touch(f"patient{p}/{i}.png" for p, i in np.ndindex(4, 2))
    with pytest.raises(ValueError, match="named as patients.*groups=False"):
        listed(root)
    assert len(listed(root, groups=False).classes) == 4


@pytest.mark.parametrize("column", ["patient_id", "folder"])
def test_a_row_labels_a_whole_folder(column):
    owners = {f"scans/{p}/{view}/{i}.png": p for p in range(6) for view in ("ap", "side") for i in range(2)}
    pd.DataFrame({column: range(6), "outcome": list("aabbab")}).to_csv(touch(owners) / "labels.csv", index=False)
    listing = listed("data/labels.csv")
    assert_grouped(listing, owners)
    assert all(e.label == "aabbab"[int(e.image.parts[2])] for e in listing.examples)


def test_names_give_the_classes_unless_a_camera_gave_them():
    root = touch(["images/great_dane_1.jpg", "images/great_dane_12.jpg", "images/Shiba Inu (3).jpg"])
    assert [e.label for e in listed(root).examples] == ["Shiba Inu", "great_dane", "great_dane"]
    with pytest.warns(UserWarning, match="outside any class"), pytest.raises(ValueError, match="no labelled images"):
        listed(touch(["IMG_1.jpg", "DSC_2.jpg"], "camera"))


@pytest.mark.parametrize(("truth", "ending"), [("1st_manual", "_manual1"), ("vessels", "")])
@pytest.mark.parametrize("scans", ["", "images"])
def test_two_folders_of_masks_are_asked_about(truth, ending, scans):
    endings = {"images": "_training", "mask": "_training_mask", truth: ending}
    root = touch(f"{folder}/{i}{end}.png" for folder, end in endings.items() for i in range(21, 25))
    with pytest.raises(ValueError, match="could hold the masks"):
        listed(Paired(root / scans, root), skip_broken=True)
    listing = listed(Paired(root / "images", root / truth))
    assert [e.image.masks[0].parent.name for e in listing.examples] == [truth] * 4


def test_a_few_folders_of_slices_are_asked_about():
    root = touch(f"{kind}/{who}/{i}.png" for kind in ("images", "masks") for who in ("ann", "bo") for i in range(3))
    with pytest.raises(ValueError, match="folders are patients.*groups=False"):
        listed(Paired(root))
    assert len({e.group for e in listed(Paired(root), groups="(.*)/").examples}) == 2


def test_names_come_only_after_the_general_statement():
    files = [f"Okafor_patient{p}_{i}.png" for p, i in np.ndindex(6, 2)] + ["Okafor.png"]
    rows = [f"{file},{'ab'[i // 2 % 2]}" for i, file in enumerate(files)] + ["Okafor's tötal,"]
    root = touch(files, "Okafor")
    (root / "Okafor_train.csv").write_text("\n".join(["file,label", *rows]), encoding="cp1252")
    (root / "Okafor_test.csv").write_text("file\nOkafor.png")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        note = listed(root).note
    texts = [*note.splitlines(), *(str(warning.message) for warning in caught)]
    assert len(texts) >= 6
    assert not [text for text in texts if re.search(r"Okafor|patient\d", re.split("such as|:\n", text)[0])]
