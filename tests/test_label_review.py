"""Correcting labels loses no work and no cell, and the saved table repeats the study."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from test_after_the_score import write
from test_choose import chosen
from test_rules import graded

from outheads import Study, label_review
from outheads.widgets.parts import still

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


def review_controls(review):
    "The name of the table, the button that saves it, and each card's menu or box."
    *_, name, save = review.children[0].children
    return name, save, [card.children[1] for card in review.children[-1].children]


def change(menu):
    menu.value = next(option for option in menu.options if option != menu.value)


@pytest.mark.parametrize("kind", ["folder", "table", "zip"])
def test_a_reviewed_table_repeats_a_study_with_an_external_test_set(kind):
    source, test = write("data", *graded(60, shares=(0.5, 0.5))), write("other", *graded(20, seed=1, shares=(0.5, 0.5)))
    if kind == "zip":
        source, test = (shutil.make_archive(name, "zip", name) for name in ("data", "other"))
    elif kind == "folder":
        source, test = "data", "other"
    options = {"test": test, "heads": ["plain"], "out": "study"}
    _, save, menus = review_controls(label_review(chosen(source, **options)))
    change(menus[0])
    save.click()
    second = chosen("corrected.csv", **options)
    assert len(pd.read_csv("corrected.csv")) == 60 and len(second.predictions) == 20
    assert "1 label(s) were changed" in second.methods and "added" not in second.methods


def test_a_review_carries_on_and_keeps_the_rest_of_the_table():
    source = Path(write("data", *graded(60, shares=(0.5, 0.5)), remark=["=sharp", "blurred"] * 30))
    source.write_text(source.read_text() + "lost.png,1,not scanned yet\n")
    original = pd.read_csv(source, dtype=str)
    with pytest.warns(UserWarning, match="Skipped 1"):
        study = chosen(source, heads=["plain"], out="study", skip_broken=True)
    _, save, menus = review_controls(label_review(study, out="data/mended.csv"))
    for menu in menus[:3]:
        change(menu)
    save.click()

    name, save, again = review_controls(label_review(Study.open("study"), out="data/mended.csv"))
    assert [menu.value for menu in again] == [menu.value for menu in menus]
    change(again[3])
    for name.value in "data/mended.csv", "data/renamed.csv":
        save.click()
        saved = pd.read_csv(name.value, dtype=str).replace("'=sharp", "=sharp")
        assert (saved != original).sum().to_dict() == dict.fromkeys(original, 0) | {"grade": 4}

    # A later round reads the saved table, which must neither be replaced nor undone by an older one.
    with pytest.warns(UserWarning, match="Skipped 1"):
        study = chosen("data/renamed.csv", heads=["plain"], out="study", skip_broken=True)
    for out in "data/renamed.csv", str(source):
        assert review_controls(label_review(study, out=out))[0].value == str(Path(out.replace(".csv", "-2.csv")))


def test_no_table_but_a_review_is_ever_replaced():
    source = write("data", *graded(60, shares=(0.5, 0.5)))
    table = pd.read_csv(source)
    table.assign(image="data/" + table["image"], grade=1 - table["grade"]).to_csv("second_rater.csv", index=False)
    before = {path: path.read_bytes() for path in Path().rglob("*.csv")}
    review = label_review(chosen("data", heads=["plain"]))
    name, save, menus = review_controls(review)
    change(menus[0])
    for name.value in str(source), "second_rater.csv", "data/corrected.csv":
        save.click()
        assert review.error.value and "delete" not in review.error.value
    assert before == {path: path.read_bytes() for path in Path().rglob("*.csv")}


def test_a_typed_label_that_is_wrong_stays_in_view_and_an_image_can_be_enlarged():
    pictures, grades = graded(60)
    review = label_review(chosen(write("data", pictures, grades + np.linspace(0, 0.9, 60)), heads=["plain"]))
    _, save, boxes = review_controls(review)
    boxes[0].value, boxes[1].value = "a lot", "1.25"
    save.click()
    assert "a lot" in review.error.value and (pd.read_csv("corrected.csv")["grade"] == 1.25).sum() == 1
    box = review_controls(review)[2][0]
    assert box.value == "a lot"
    box.value = "2"
    assert not review.error.value

    view, _, enlarge = review.children[-1].children[0].children
    enlarge.value = True
    assert "width: 800px" in view.value


@pytest.mark.parametrize("kind", ["table", "folders", "zip"])
def test_a_reviewed_table_is_the_same_study_with_one_label_changed(kind):
    pictures, grades = graded(90, shares=(0.4, 0.3, 0.3))
    names = np.array(["-", "+", "++"])[grades]
    source = write("data", pictures, names, patient=np.arange(90) // 2, split=["train"] * 60 + ["test"] * 30)
    if kind != "table":
        for i, name in enumerate(names):
            Path("sorted", "train" if i < 60 else "test", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pictures[i]).save(
                Path("sorted", "train" if i < 60 else "test", name, f"patient{i // 2}_{i}.png")
            )
        source = shutil.make_archive("sorted", "zip", "sorted") if kind == "zip" else "sorted"
    options = {"heads": ["plain"], "classes": ["-", "+", "++"], "out": "study"}
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    first = chosen(source, **options)
    review = label_review(first)
    (*_, name, save), menu = review.children[0].children, review.children[-1].children[0].children[1]
    menu.value = next(option for option in menu.options if option != menu.value)
    name.value = "data/labels.csv"
    save.click()
    assert "exists already" in review.error.value
    name.value = "corrected.csv"
    save.click()
    assert before == {path: path.read_bytes() for path in before} and not review.error.value

    second = chosen("corrected.csv", **options)
    assert "1 label(s) were changed" in second.methods and "added" not in second.methods
    assert second.predictions["group"].nunique() == 15 and len(second.predictions) == 30
    assert second.arms[0].embeddings()[0].n_new == 0
    if kind == "zip":
        assert chosen("corrected.csv", images=source, **options).score == second.score


def test_a_review_of_several_labels_keeps_their_columns_and_counts_one_change():
    pictures, flags = graded(60, shares=(0.5, 0.5))[0], {"edema": np.arange(60) % 2, "mass": np.arange(60) // 3 % 2}
    options = {"heads": ["plain"], "label_col": ["mass", "edema"], "out": "study"}
    review = label_review(chosen(write("data", pictures, [""] * 60, **flags), **options))
    box = review.children[-1].children[0].children[1]
    box.value = "edema" if box.value != "edema" else "mass"
    review.children[0].children[-1].click()
    verdict = chosen("corrected.csv", **options).verdict
    assert "before 1 label(s) were changed (those are scored too" in verdict


def test_suspects_have_their_pictures_without_files():
    study = chosen(graded(60, shares=(0.5, 0.5)), test=graded(20, seed=1, shares=(0.5, 0.5)), heads=["plain"])
    assert still(label_review(study)).count("<img") == 8
