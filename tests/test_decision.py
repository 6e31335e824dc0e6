"""Every study ends in a decision, made on validation data, with a score that does not flatter it."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from false_wins import Design, coverage, simulate
from fastai.learner import load_learner
from helpers import IMAGES, LABELS, quick, tiny_net
from PIL import Image
from released import deep_digits
from scipy.stats import binomtest
from sklearn import metrics as sk
from torch import nn

from outheads import Study, evaluate, head_learner, image_dls
from outheads.cli import main
from outheads.evaluation.intervals import estimate, leave_outs
from outheads.study import search
from outheads.study.stats import Difference, Scores, differences
from outheads.study.verdict import advice
from outheads.tasks.classification import Classes

ODD = IMAGES[:400], np.array(["even", "odd"])[LABELS[:400] % 2]


def blind(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 1), nn.Threshold(1e9, 0), nn.Linear(1, n_out))


def test_equal_heads_rarely_win_and_a_gain_of_five_is_found():
    """Loose bounds for 300 studies; the benchmark has the exact rates."""
    found = simulate(Design(gain=5, studies=300))
    assert found["false_call"] < 0.09 and found["found"] > 0.68
    assert simulate(Design(erratic=0, patients=40, images_each=5, studies=200))["false_call"] < 0.1
    assert coverage(Design(patients=20, images_each=10, studies=300)) > 0.91


@pytest.mark.parametrize("name", ["accuracy", "balanced_accuracy", "kappa", "auc", "macro_f1", "log_loss"])
def test_intervals_hold_the_score_stay_in_bounds_and_are_never_a_point(name):
    rng, metric = np.random.default_rng(0), Classes.metric(name)
    for _ in range(25):
        n, seeds = int(rng.integers(4, 40)), int(rng.integers(2, 4))
        y, weights = np.arange(n) % 2, leave_outs(np.arange(n))
        skills = rng.choice([-50, 0, 1, 50], size=2)  # always wrong and always right are among them
        p = np.exp(rng.normal(size=(2, seeds, n, 2)) + skills[:, None, None, None] * np.eye(2)[y] / 5)
        draws = np.array([[metric.function(run / run.sum(1, keepdims=True), y, weights) for run in arm] for arm in p])
        value, low, high = estimate(draws[0, 0], metric.bounds)
        assert metric.bounds[0] - 1e-9 <= low <= value <= high <= metric.bounds[1] + 1e-9 and low < high
        arms = {arm: Scores(each, each[:, :1]) for arm, each in zip("abc", [*draws, draws[0]], strict=True)}
        for d in differences(arms, "a", metric, n_groups=n).values():
            assert -metric.span <= d.interval[0] < d.interval[1] <= metric.span


def test_the_printed_line_loads_the_model_in_a_fresh_namespace():
    study, names = quick(arch="compact", heads=["plain"], seeds=1, epochs=1, out="it's here"), {}
    exec(study.verdict.splitlines()[1].removeprefix("Load it with: "), names)
    assert names["learn"].predict(IMAGES[0])[2].equal(study.learner("plain").predict(IMAGES[0])[2])


def test_a_tie_keeps_the_plain_head_and_says_how_much_there_is_to_gain():
    study = quick(heads=["scaled:alpha=1"], trials=2, out="study")
    use, load, finding, caveat, *_ = study.verdict.splitlines()
    assert study.best == study.best.head == "trained" and use.startswith("Use the plain head")
    assert finding == "No head is more than 5.0 points better, so keep the plain one."  # three of 60 images
    assert "2 trials are hardly tuning" in caveat
    assert load.endswith("it needs your arch again.")
    loaded = Study.open("study").learner(arch=tiny_net)
    assert loaded.predict(IMAGES[0])[2].equal(study.learner().predict(IMAGES[0])[2])
    assert str(study).startswith(use) and study._repr_html_().startswith("<p>Use the plain head")


def test_a_clear_winner_is_chosen_with_the_options_that_it_had(monkeypatch):
    monkeypatch.setattr(search, "spec_of_trial", lambda head, trial: getattr(head, "name", head).replace("1.0", "2.0"))
    study = quick(heads=["ensemble"], baseline=blind, epochs=9, trials=3, seeds=5, recipe="digits")
    best, tuned = study.best, study.runs.query("setting == 'tuned' and head != 'blind'")
    row = study.table.iloc[-1]
    assert (best.head, row["head"]) == ("ensemble:alpha=1.0",) * 2
    assert best == row["spec"] == tuned["spec"].iloc[0] != best.head and (best.lr, best.wd) == (row["lr"], row["wd"])
    assert f"Use the {best} head" in study.verdict and f"- {best} is better" in study.verdict
    chosen = tuned.loc[tuned["valid_accuracy"].idxmax()]
    assert (best.seed, study.score.value) == (chosen["seed"], pytest.approx(chosen["accuracy"]))
    oracle = binomtest(round(60 * chosen["accuracy"]), 60).proportion_ci()
    assert study.score[1:] == pytest.approx(tuple(oracle))
    for learn in (study.learner(best), study.learner(best.spec), head_learner(image_dls(ODD), tiny_net(), best)):
        assert f"alpha={learn.model.fc.alpha}" in best


def test_the_score_is_not_that_of_the_luckiest_run():
    labels = np.random.default_rng(0).integers(2, size=400)  # nothing can be learned
    study = quick((IMAGES[:400], labels), heads=["random", "1to1", "scaled"], seeds=3, epochs=1, folds=2, per_class=30)
    assert study.score.value == pytest.approx((study.predictions["label"] == study.predictions["predicted"]).mean())
    for fold, rows in study.predictions.groupby("fold"):
        runs = study.runs[(study.runs["fold"] == fold) & (study.runs["head"] == rows["head"].iloc[0])]
        chosen = runs.sort_values(["valid_accuracy", "valid_log_loss"], ascending=[False, True]).iloc[0]
        assert (rows["label"] == rows["predicted"]).mean() == pytest.approx(chosen["accuracy"])


def test_test_labels_change_neither_the_choice_nor_the_predictions():
    right, wrong = (
        quick(heads=["ensemble", "random"], trials=2, test=(IMAGES[300:400], labels))
        for labels in (LABELS[300:400], LABELS[400:500])
    )
    assert vars(right.best) == vars(wrong.best)
    assert right.predictions.drop(columns="label").equals(wrong.predictions.drop(columns="label"))


def test_folds_give_a_verdict_with_one_seed_and_a_prediction_for_every_image():
    study = quick((*ODD, np.arange(400) // 4), folds=3, seeds=1, trials=2, epochs=2, metric="auc", per_class=20)
    table = study.predictions
    assert list(table) == ["id", "group", "fold", "label", "predicted", "p(even)", "p(odd)", "head"]
    assert table["id"].nunique() == len(table) == 400 and table.groupby("group")["fold"].nunique().max() == 1
    assert study.score.value == pytest.approx(sk.roc_auc_score(table["label"], table["p(odd)"]))
    assert study.table["outcome"].iloc[-1] != "no verdict" and "3-fold cross-validation" in study.methods
    assert study.plot_curves()[1].get_ylabel().startswith("valid auc")


def test_cross_validation_is_advised_where_it_would_settle_the_question():
    study = quick(heads=["1to1"], trials=2, seeds=3)
    study.results.differences["tuned"]["1to1"] = Difference(0.06, 0.04**2, 59, 0.01**2, 8, 3, shared=0.009**2)
    assert advice(study) == ["If the lead of 1to1 is real, folds=5 may show it, by testing all 300 images and not 60."]


def brier_loss(y, p):
    return sk.brier_score_loss(y, p[:, 1])


@pytest.mark.report
def test_your_own_metric_tunes_decides_and_is_there_when_the_study_is_reopened():
    with pytest.raises(ValueError, match="greater_is_better"):
        quick(ODD, metric=brier_loss)
    study = quick(ODD, metric=brier_loss, greater_is_better=False, trials=2, epochs=2, out="study")
    for _, trials in study.trials.groupby("head"):
        assert trials.loc[trials["valid_own_brier_loss"].idxmin(), "chosen"]
    table, reopened = study.predictions, Study.open("study")
    assert study.score.value == pytest.approx(sk.brier_score_loss(table["label"] == "odd", table["p(odd)"]))
    assert reopened.verdict == study.verdict and "Its brier loss is" in study.verdict
    pd.testing.assert_frame_equal(reopened.table, study.table)
    with pytest.raises(ValueError, match=r"metric failed on targets .* use p.argmax\(1\)"):
        quick(ODD, metric=sk.f1_score, greater_is_better=True)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_threshold_is_set_on_validation_data_and_kept_with_the_model():
    study = quick(ODD, sensitivity=0.95, positive="even", heads=["trained"], seeds=1, per_class=40, out="study")
    p, y = study.learner().get_preds()
    table, threshold = study.predictions, study.evaluate().threshold
    assert 0.95 <= (p[y == 0, 0] >= threshold).double().mean() < 0.95 + 1 / (y == 0).sum()
    assert (table["predicted"] == "even").equals(table["p(even)"] >= threshold)
    assert study.score.value == pytest.approx((table["label"] == table["predicted"]).mean())
    assert f"decision threshold of {threshold:.4g} for 'even'" in study.verdict
    changed = table[(table["p(even)"] > 0.5) != (table["predicted"] == "even")].iloc[0]
    learn = Study.open("study").learner(arch=tiny_net)
    learn.export()
    for each in (learn, load_learner("export.pkl")):
        assert each.predict(IMAGES[int(changed["id"][7:-1])])[0] == changed["predicted"]
    with pytest.raises(ValueError, match="needs a positive class"):
        quick(sensitivity=0.9)


def test_a_reopened_learner_is_evaluated_as_the_live_one_until_it_changes():
    live = quick(out="study", seeds=1).learner()
    reopened = Study.open("study").learner(arch=tiny_net)
    for split in ("valid", "test"):
        pd.testing.assert_frame_equal(
            evaluate(reopened, split=split).table, evaluate(live, split=split).table, atol=1e-5
        )
    next(reopened.model.parameters()).data += 1
    with pytest.raises(ValueError, match="has changed since its study"):
        evaluate(reopened, split="test")


@pytest.mark.report
def test_the_report_opens_with_the_decision_and_comes_with_its_files(capsys):
    Path("data").mkdir()
    for i in range(120):
        Image.fromarray(IMAGES[i]).save(f"data/{i}.png")
    columns = {"label": np.array(["<i>_a", "50% b"])[LABELS[:120] % 2], "site": ["north", "south"] * 60}
    table = pd.DataFrame({"image": [f"{i}.png" for i in range(120)], "name": [f"Ms {i}" for i in range(120)]} | columns)
    table.to_csv("data/labels.csv", index=False)
    command = "compare data --heads ensemble --epochs 2 --seeds 2 --trials 2 --n-jobs 1 --out study"
    assert main(command.split()) == 0
    study, page = Study.open("study"), Path("study/report.html").read_text(encoding="utf-8")
    assert capsys.readouterr().out.lstrip().startswith(study.verdict)
    text = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page)
    places = [
        text.index(each) for each in ("Use the ", "Did a head help", "north", "Methods", "warnings", "Study.open(")
    ]
    assert places == sorted(places) and "<i>" not in page
    assert not re.search("kappa|top-?5|paper", text.partition("Terms")[0])
    assert "for 2 epochs with SGD" in Path("study/methods.txt").read_text(encoding="utf-8")
    assert r"50\% b" in Path("study/tables.tex").read_text(encoding="utf-8")
    assert len(list(Path("study/figures").glob("*.svg"))) == page.count("<figure>") > 4
    assert pd.read_csv("study/predictions.csv")["id"].equals(study.predictions["id"])
    assert list(json.loads(Path("study/study.json").read_text(encoding="utf-8"))["test"][0]["columns"]) == ["site"]


def test_a_study_is_read_after_a_change_of_directory(monkeypatch):
    table = pd.read_csv(deep_digits()).assign(site=["north", "south"] * 30)
    quick(table, images="deep", per_class=None, seeds=1, out="study")
    study = Study.open("study")
    monkeypatch.chdir("deep")
    assert study.runs["accuracy"].notna().all()
    by_site = evaluate(study.learner(arch=tiny_net)).by("site")
    assert set(by_site.index.get_level_values(0)) == {"north", "south"}
