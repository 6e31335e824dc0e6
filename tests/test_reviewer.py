"""What a reviewer asks: shortcuts, added value over clinical variables, and the report's usual items."""

import html
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from torch import nn

from outheads import Study, choose, evaluate, open_model, predict, to_onnx
from outheads.cli import main
from outheads.evaluation.page import where_it_fails
from outheads.evaluation.scored import Scored
from outheads.evaluation.shortcuts import shortcut_table
from outheads.evaluation.summary import Evaluation
from outheads.tasks.classification import Classes, Grades

pytestmark = [pytest.mark.report, pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")]
BINARY = Classes(("healthy", "ill"))


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


def cohort(folder="data", n=300, seed=0, border=25, labels=("healthy", "ill"), **columns):
    """Faint stripes show the label, a border the hospital, and age raises the risk without showing."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2
    hospital = y ^ (rng.random(n) < 0.15)
    Path(folder).mkdir()
    for i in range(n):
        pixels = rng.normal(110, 25, (8, 8)) + 3 * y[i] * (-1) ** np.arange(8)[:, None]
        pixels[:, [0, -1]] += border * hospital[i]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder}/{i}.png")
    table = pd.DataFrame({"image": [f"{i}.png" for i in range(n)], "label": np.array(labels)[y]})
    age = pd.Series(rng.normal(55 + 15 * y, 10).round()).mask(rng.random(n) < 0.05)
    table = table.assign(hospital=np.array(["north", "south"])[hospital], age=age, sex=rng.choice(["F", "M"], n))
    table.assign(**columns).to_csv(f"{folder}/labels.csv", index=False)
    return f"{folder}/labels.csv"


def chosen(source, **options):
    return choose(source, **{"arch": network, "metric": "auc", "folds": 3, "progress": False} | options)


def text_of(path):
    page = Path(path).read_text(encoding="utf-8")
    return html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page)).replace("\xa0", " ")


def first_box(path):
    return html.unescape(re.search(r'(?s)<div class="decision">(.*?)</div>', Path(path).read_text(encoding="utf-8"))[1])


def test_a_planted_hospital_is_caught_unasked():
    source = cohort(result=lambda t: t["label"].str.upper(), seen_by=lambda t: "Dr Okafor " + t["sex"])
    study = chosen(source, label_col="label", out="study")
    found, rows = (
        study.shortcuts,
        pd.read_csv(source).assign(id=lambda t: "data/" + t["image"]).merge(study.predictions, on="id"),
    )
    assert found.index[found["flagged"]].tolist() == ["hospital"]
    assert found.loc["result", "note"] == "restates the label"
    each = rows.groupby("hospital")[["label_x", "p(ill)"]].apply(
        lambda t: roc_auc_score(t["label_x"] == "ill", t["p(ill)"])
    )
    row = found.loc["hospital"]
    assert row["low"] < row["within"] < row["high"] and each.min() <= row["within"] <= each.max()
    assert row["within"] == pytest.approx(each.mean(), abs=0.02) and row["overall"] == pytest.approx(study.score.value)
    assert row["predicted_by_images"] > 0.9 > 0.65 > found.loc["sex", "predicted_by_images"]
    for text in study.verdict, first_box("study/report.html"), study.about["card"]:
        assert f"'hospital', the images' AUC is {row['within']:.3f}" in text
    pd.testing.assert_frame_equal(Study.open("study").shortcuts, found)
    assert "Okafor" not in text_of("study/report.html") + Path("study/tables.tex").read_text(encoding="utf-8")


def test_a_hospital_that_the_images_do_not_show_is_no_shortcut():
    study = chosen(cohort(border=0))
    assert not study.shortcuts["flagged"].any() and "shortcut" not in study.verdict
    assert study.shortcuts.loc["hospital", "predicts_label"] > 0.75


def test_what_the_files_show_is_examined_without_a_table():
    table = pd.read_csv(cohort("source"))
    for name, label, hospital in table[["image", "label", "hospital"]].to_numpy():
        Path("data", label).mkdir(parents=True, exist_ok=True)
        Image.open(f"source/{name}").save(
            Path("data", label, name).with_suffix(".bmp" if hospital == "north" else ".png")
        )
    assert chosen("data").shortcuts["flagged"].to_dict() == {"file format": True}


def made_up(task, y_score, y_true, **columns):
    return Scored(task, y_score, y_true, range(len(y_true)), [None] * len(y_true), pd.DataFrame(columns).astype(str))


def test_ten_columns_of_noise_are_seldom_flagged():
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(60):
        y = rng.integers(2, size=rng.integers(40, 200))
        p, columns = expit(rng.normal(y)), {f"c{k}": rng.integers(2 + k**2, size=len(y)) for k in range(10)}
        flagged += shortcut_table(made_up(BINARY, np.c_[1 - p, p], y, **columns))["flagged"].any()
    assert flagged <= 3


def test_a_shortcut_for_one_class_of_many_is_not_averaged_away():
    rng = np.random.default_rng(0)
    y = rng.integers(8, size=1200)
    clinic = (y == 7) ^ (rng.random(1200) < 0.1)
    logits = rng.normal(np.eye(8)[y]) + 3 * np.outer(clinic, np.eye(8)[7])
    y_score = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    found = shortcut_table(
        made_up(Classes(tuple("abcdefgh")), y_score, y, clinic=clinic, is_h=y == 7, vowel=y % 4 == 0)
    )
    assert found["flagged"].to_dict() == {"clinic": True, "is_h": False, "vowel": False}


def test_covariates_add_their_value_and_travel_with_the_model(capsys):
    study = chosen(cohort(border=0), covariates=["Age", "sex"], out="study")
    value = study.added_value
    assert value.index.tolist() == ["covariates", "images", "both"] and tuple(value.loc["both"])[:3] == study.score
    table = pd.read_csv("data/labels.csv")
    by_age = roc_auc_score(table["label"] == "ill", table["age"].fillna(table["age"].median()))
    assert value.loc["covariates", "value"] == pytest.approx(by_age, abs=0.02)
    assert value.loc["images", "value"] == pytest.approx(chosen("data/labels.csv").score.value, abs=1e-6)
    assert value.loc["images", "difference_low"] > 0
    pd.testing.assert_frame_equal(Study.open("study").added_value, value)
    assert "from the images alone" in first_box("study/report.html") and "covariates" in set(study.members["member"])

    model, new = open_model("study/model.safetensors", arch=network), pd.read_csv(cohort("new", 40, seed=1, border=0))
    rows = predict(model, new.drop(columns="label"), folder="new")
    assert rows["p(ill)"].to_numpy() == pytest.approx(evaluate(model, "new/labels.csv").predictions["p(ill)"], abs=1e-5)
    older = predict(model, new.assign(age=new["age"].fillna(50) + 20), folder="new")
    assert (older["p(ill)"] > rows["p(ill)"])[new["age"].notna()].all()
    session = onnxruntime.InferenceSession(to_onnx(model, "model.onnx"))
    assert list(json.loads(session.get_modelmeta().custom_metadata_map["covariates"])) == ["age", "sex"]
    for (name, age, sex), expected in zip(new[["image", "age", "sex"]].to_numpy(), rows["p(ill)"], strict=True):
        inputs = {"image": np.array(Image.open(f"new/{name}"))[..., None], "age": np.float32([age]), "sex": [sex]}
        assert session.run(None, inputs)[0][1] == pytest.approx(expected, abs=1e-4)

    without_age = new.drop(columns="age")
    for call in (
        lambda: predict(model, without_age, folder="new"),
        lambda: evaluate(model, without_age, images="new"),
        lambda: predict(model, "new/0.png"),
        lambda: model.predict("new/0.png"),
    ):
        with pytest.raises(ValueError, match="covariate.*'age'.* missing"):
            call()
    with pytest.warns(UserWarning, match="'sex' has 1 value"):
        predict(model, new.assign(sex="unknown"), folder="new")
    with pytest.raises(ValueError, match="cannot be trained further|has no"):
        study.learner().fit(1)


def test_covariates_are_read_by_their_values_and_kept_to_their_range():
    source = cohort(
        n=120,
        eye_pressure=lambda t: t["age"] / 3,
        carer=["Okafor"] * 5 + ["none"] * 57 + ["spouse"] * 58,
        patient_id=[0] * 5 + [*range(1, 116)],
    )
    with pytest.warns(UserWarning, match="will list the values of the covariate 'carer'"):
        study = chosen(source, covariates=["eye_pressure", "carer"], out="study")
    assert study.added_value.loc["covariates", "value"] > 0.75
    assert b"okafor" not in Path("study/model.safetensors").read_bytes().lower()
    with pytest.raises(ValueError, match="'eye_pressure' are far from.*same unit"):
        predict(study.learner(), pd.read_csv(source).assign(eye_pressure=9000), folder="data")


def test_changed_covariates_are_fitted_again():
    source = cohort(n=120)
    before = chosen(source, covariates=["age"], out="study").added_value
    pd.read_csv(source).assign(age=lambda t: t["age"].sample(frac=1, random_state=0).to_numpy()).to_csv(
        source, index=False
    )
    after = chosen(source, covariates=["age"], out="study").added_value
    assert after.loc["covariates", "value"] < 0.65 < before.loc["covariates", "value"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("result", "gives the label away"),
        ("tumour_size", "gives the label away"),
        ("score", "gives the label away"),
        ("label", "is the label"),
        ("code", "an identifier"),
        ("weight", "also .'heavy'."),
        ("bmi", "covariates"),
    ],
)
def test_a_covariate_that_cannot_be_one_is_refused(name, cause):
    ill, rows = np.arange(60) % 2, np.arange(60)
    columns = {"result": 1 - ill, "tumour_size": np.where(ill, 1 + rows / 7, np.nan), "score": ill + rows / 99}
    source = cohort(n=60, code=[f"x{i}" for i in rows], weight=["heavy", *(60 + rows[1:] // 2 % 13)], **columns)
    with pytest.raises(ValueError, match=cause):
        chosen(source, label_col="label", covariates=[name], groups=False)


def test_the_shell_takes_covariates(capsys):
    source, arch = cohort(n=80), ["--arch", "resnet18.a1_in1k", "--size", "32", "--folds", "2"]
    assert main(["choose", source, "--covariates", "age", "sex", "--out", "study", *arch]) == 0
    capsys.readouterr()
    assert main(["predict", "study", cohort("new", 6, seed=1)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 7
    assert main(["predict", "study", "new/0.png"]) != 0 and "'age', 'sex'" in capsys.readouterr().err


def test_a_subgroup_that_is_clearly_worse_is_named():
    y, site = np.arange(400) % 2, np.repeat(["north", "south"], [300, 100])
    guessed = np.where(site == "north", y, np.arange(400) // 2 % 2)
    assert "Where site is south" in where_it_fails(
        Evaluation(made_up(Classes(("a", "b")), np.eye(2)[guessed], y, site=site))
    )
    assert "Where site" not in where_it_fails(Evaluation(made_up(Classes(("a", "b")), np.eye(2)[y], y, site=site)))


def test_the_report_opens_as_a_journal_expects():
    source = cohort(patient_id=np.arange(300) // 4 * 2 + np.arange(300) % 2)
    study = chosen(source, sensitivity=0.9, metric="accuracy", per_patient=True, out="study")
    box, page = first_box("study/report.html"), text_of("study/report.html")
    assert "predicts the column 'label' from images" in box and "300 images of 150 patients" in box
    assert "external validation" in box and "its sensitivity is" in box
    assert "each fold had its own threshold" in box and "Within the levels of 'hospital'" in box
    assert "accuracy" not in box and "committee" not in box and "/75 false negatives" in box
    for item in "calibration slope", "Brier score", "by outcome", "events", "difference in AUC", "reference standard":
        assert item in page
    assert page.index("Participants") < page.index("Methods") < page.index("Appendix") < page.index("learner()")
    assert "multiple-instance learning" in study.methods and "cuts" not in study.methods

    away = cohort("away", 200, seed=1, patient_id=1000 + np.arange(200), age=lambda t: t["age"] + 8)
    evaluate(study.learner(), away, out="external")
    bands = [set(re.findall(r"age (\d+ to \d+)", text_of(f"{folder}/report.html"))) for folder in ("study", "external")]
    assert len(bands[1]) >= 3 and bands[1] <= bands[0]
    assert "multiple-instance learning" in Path("external/methods.txt").read_text(encoding="utf-8")
    assert Path("external/figures/roc-curve-and-auc.svg").exists()


def test_calibration_is_that_of_a_logistic_regression_on_the_logit():
    rng = np.random.default_rng(0)
    z = rng.normal(-0.5, 2, 400)
    y, p = (rng.random(400) < expit(0.6 * z - 0.4)).astype(int), expit(z)
    table = Evaluation(made_up(BINARY, np.c_[1 - p, p], y)).table["value"]
    slope = LogisticRegression(C=1e9, tol=1e-10).fit(logit(p)[:, None], y).coef_.item()
    assert table["calibration_slope"] == pytest.approx(slope, abs=1e-4)
    assert expit(z + table["calibration_intercept"]).mean() == pytest.approx(y.mean())
    assert table["brier"] == pytest.approx(brier_score_loss(y, p))


def test_the_worst_failure_among_grades_is_named():
    y_true, given = np.repeat([0, 1, 2, 3, 4], [100, 60, 60, 20, 10]), np.repeat([0, 1, 2, 3, 4], [110, 55, 67, 13, 5])
    found = Evaluation(made_up(Grades(tuple("01234")), np.eye(5)[given], y_true)).view.weakness()
    assert found.startswith("17/30 images of grade '3' or above (57%) are called lower")


def test_a_class_keeps_its_colour_and_small_subgroups_get_no_score():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=90)
    y_score = rng.dirichlet(np.ones(3), 90) + np.eye(3)[y] * [0.6, 0.3, 0.1]
    found = Evaluation(
        made_up(Classes(tuple("abc")), y_score / y_score.sum(1, keepdims=True), y, site=["x"] * 88 + ["y"] * 2)
    )
    colours = set()
    for legend in (legend for figure in found.figures(private=False).values() for legend in figure.legends):
        colours |= {
            (text.get_text()[0], line.get_color()) for text, line in zip(legend.texts, legend.get_lines(), strict=True)
        }
    assert len(colours) == 3
    assert set(found.table_by("site").iloc[1, 2:]) == {"–"}
