"""Frozen features, several backbones, and `choose`."""

import inspect
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import IMAGES, LABELS, quick, tiny_net
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import cohen_kappa_score
from test_rules import graded
from torch import nn

from outheads import Study, choose, compare, evaluate, open_model
from outheads.cli import main
from outheads.study import decide
from outheads.training import embedding

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


def net(width=2, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36 * width, 3))


def chosen(source, **options):
    settings = {"arch": net(), "fine_tune": False, "precision": "float32", "n_jobs": 1, "progress": False}
    return choose(source, **settings | options)


def frozen(source, **options):
    settings = {"arch": net(), "heads": ["trained"], "frozen": True, "trials": 0, "n_jobs": 1, "progress": False}
    return compare(source, **settings | options)


def probabilities(learn, items):
    with learn.no_bar():
        return learn.get_preds(dl=learn.dls.test_dl(list(items)))[0].numpy()


def features_of(study, pictures):
    learn = study.learner()
    x = learn.dls.test_dl(list(pictures), bs=len(pictures)).one_batch()[0].as_subclass(torch.Tensor)
    return learn.model.cpu()[:-1](x.cpu()).detach().double().numpy()


def write_table(n=120):
    """Graded images of patients with two each, and no split."""
    Path("data").mkdir()
    pictures, grades = graded(n, shares=(0.5, 0.3, 0.2))
    for i, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"data/{i}.png")
    table = {"image": [f"{i}.png" for i in range(n)], "grade": grades, "patient_id": np.arange(n) // 2}
    pd.DataFrame(table).to_csv("data/labels.csv", index=False)
    return "data/labels.csv"


THREE = IMAGES[LABELS < 3], LABELS[LABELS < 3]
TRAIN, TEST = tuple(each[:90] for each in THREE), tuple(each[90:150] for each in THREE)


def test_the_frozen_head_is_scikit_learns_on_all_images_outside_the_test_set():
    study = frozen(TRAIN, test=TEST)
    a, b = features_of(study, TRAIN[0]), features_of(study, TEST[0])
    varies = a.std(0) > 1e-4 * a.std(0).max()
    a, b = ((x[:, varies] - a[:, varies].mean(0)) / a[:, varies].std(0) for x in (a, b))
    theirs = LogisticRegression(C=1 / (90 * 0.1), tol=1e-8, max_iter=1000).fit(a, TRAIN[1])
    ours, logits = np.log(study.predictions.filter(like="p(").to_numpy()), theirs.decision_function(b)
    ours, logits = (x - x.mean(1, keepdims=True) for x in (ours, logits))
    assert np.corrcoef(ours.ravel(), logits.ravel())[0, 1] > 0.9999, "they differ by the temperature alone"


def test_regression_on_frozen_features_is_a_ridge():
    """Its loss is Huber's, which for errors this small is half the square."""
    numbers = [(pictures, pictures.mean((1, 2)) + 10.5 * labels) for pictures, labels in (TRAIN, TEST)]
    study = frozen(numbers[0], test=numbers[1], task="regression")
    a, b = features_of(study, TRAIN[0]), features_of(study, TEST[0])
    a, b = ((x - a.mean(0)) / a.std(0).clip(1e-6) * (a.std(0) > 1e-6) for x in (a, b))
    theirs = Ridge(90 * 0.1).fit(a, numbers[0][1]).predict(b)
    assert study.predictions["predicted"].to_numpy() == pytest.approx(theirs, abs=0.2)
    assert probabilities(study.learner(), TEST[0])[:, 0] == pytest.approx(theirs, abs=0.2)


def test_several_labels_are_learned_from_frozen_features():
    tagged = [(pictures, np.stack([labels > 0, labels > 1], 1).astype(int)) for pictures, labels in (TRAIN, TEST)]
    study = frozen(tagged[0], test=tagged[1])
    assert study.score.value > 0.9
    assert probabilities(study.learner(), TEST[0]) == pytest.approx(study.predictions.filter(like="p("), abs=1e-4)


@pytest.mark.report
def test_from_a_table_to_a_model_and_then_by_another_metric_without_opening_an_image():
    source, options = write_table(), {"arch": [net(), net(1, seed=1)], "folds": 2, "out": "study"}
    study = chosen(source, metric="kappa", **options)
    rows = study.predictions
    assert set(study.table["head"]) == {"trained", "committee"} and study.table["arch"].nunique() == 3
    assert len(rows) == rows["id"].nunique() == 120 and (rows.groupby("group")["fold"].nunique() == 1).all()
    assert study.score.value == pytest.approx(cohen_kappa_score(rows["label"], rows["predicted"], weights="quadratic"))
    assert tuple(study.evaluate().table.iloc[0]) == pytest.approx(study.score), "kappa leads the report's scores"
    assert study.best.head in Path("study/report.html").read_text(encoding="utf-8").replace("plain", "trained")

    learn, files = study.learner(), rows["id"][:10]
    arch = options["arch"]
    assert study.best == "committee" and study.members["backbone"].nunique() == 2
    assert len(learn.dls.train_ds) == 120
    for again in open_model("study/model.safetensors", arch=arch), Study.open("study").learner(arch=arch):
        assert probabilities(again, files) == pytest.approx(probabilities(learn, files), abs=1e-5)
    with pytest.raises(ValueError, match="fitted on every image"):
        evaluate(learn, split="test")

    with (
        patch.object(Image, "open", side_effect=AssertionError("decoded")),
        patch.object(embedding, "_embed", side_effect=AssertionError("embedded")),
        patch("outheads.study.api.write_report"),  # which shows the worst errors
    ):
        second = chosen(source, metric="balanced_accuracy", **options)
    assert (second.metric, {arm.rule for arm in second.arms}) == ("balanced_accuracy", {"shares"})
    assert probabilities(study.learner(), files) == pytest.approx(probabilities(learn, files)), "the first is not lost"


def test_a_damaged_cache_is_made_again():
    source = write_table(40)
    first = frozen(source, out="study").predictions
    for path in [*Path("study/features").iterdir(), *Path("study/runs").iterdir()]:
        path.write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="damaged"):
        pd.testing.assert_frame_equal(frozen(source, out="study").predictions, first)


def test_nothing_about_the_test_set_moves_the_choice_or_the_model():
    others = (255 - TEST[0][:30], TEST[1][:30][::-1].copy())
    first, second = (chosen(TRAIN, test=test, heads=["ordinal", "committee"]) for test in (TEST, others))
    assert vars(first.best) == vars(second.best)
    assert probabilities(first.learner(), TEST[0]) == pytest.approx(probabilities(second.learner(), TEST[0]), abs=1e-4)
    assert probabilities(first.learner(), TEST[0]) == pytest.approx(first.predictions.filter(like="p("), abs=1e-3)


def test_on_shuffled_labels_of_patients_with_like_images_the_interval_covers_chance():
    rng = np.random.default_rng(0)
    patients, labels = np.repeat(np.arange(60), 3), np.repeat(rng.permutation(60) % 2, 3)
    pictures = rng.integers(0, 200, (60, 8, 8))[patients] + rng.integers(0, 40, (180, 8, 8))
    groups = {f"{i}": patient for i, patient in enumerate(patients)}
    Path("data").mkdir()
    for i, picture in enumerate(pictures):
        Image.fromarray(picture.astype(np.uint8)).save(f"data/{i}.png")
    table = {"image": [f"{name}.png" for name in groups], "label": labels, "patient_id": patients}
    pd.DataFrame(table).to_csv("data/labels.csv", index=False)
    study = chosen("data/labels.csv", arch=net(6), folds=2)
    assert study.score.low < 0.5 < study.score.high
    assert study.trials["valid_accuracy"].max() < 0.8, "the inner folds keep patients together too"


def test_a_threshold_is_set_on_held_out_predictions_and_goes_with_the_model():
    pictures, grades = graded(300, shares=(0.7, 0.3))
    study = chosen((pictures[:200], grades[:200]), test=(pictures[200:], grades[200:]), sensitivity=0.9)
    held_out = evaluate(study.learner())
    assert 0.9 <= held_out.table.loc["sensitivity", "value"] < 0.93
    assert f"{held_out.threshold:.4g}" in study.verdict


def test_fine_tuning_competes_and_a_winner_is_trained_again_on_everything():
    def the_leader(results, holder, arms, folds):
        return decide.leader(results, arms, folds)

    warm = quick(TRAIN, heads=["trained"], seeds=1, arch=lambda: tiny_net(8)).learner().model
    with patch.object(decide, "_challenged", the_leader):
        study = chosen(TRAIN, test=TEST, arch=warm, heads=["trained"], fine_tune=True, out="study")
        assert study.table["frozen"].tolist() == [True, False]
        assert (study.best.fold, len(study.learner().dls.train_ds)) == (-1, 90)
        assert "trained again" in study.verdict
    assert decide.pick(study.results, [0]).arm == study.baseline, "it has no clear lead over the frozen head"


def test_backbones_that_are_trained_each_get_runs_of_their_own():
    study = quick(TRAIN, arch=[tiny_net(8), tiny_net(12)], heads=["random"], epochs=1, seeds=1)
    assert study.table["arm"].nunique() == 4 and study.table["head"].nunique() == study.table["arch"].nunique() == 2
    assert study.table["parameters"].nunique() == 4
    assert study.learner(study.table["arm"][3]).model.fc.n_in == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": ["ensemble"]}, "cannot be fitted to frozen features"),
        ({"epochs": 3}, "leave out epochs"),
        ({"frozen": "yes"}, "frozen must be"),
        ({"arch": []}, "at least one backbone"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(options, message):
    with pytest.raises(ValueError, match=message):
        frozen(TRAIN, out="study", **options)
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"source": "no such folder"}, "no such folder"),
        ({"metric": "kapa"}, "kappa"),
        ({"heads": ["odinal"]}, "odinal"),
    ],
)
def test_mistakes_are_named_before_a_backbone_is_fetched(mistake, message):
    with patch("outheads.study.lineup.as_backbone") as fetch, pytest.raises((ValueError, OSError), match=message):
        choose(**{"source": TRAIN} | mistake)
    fetch.assert_not_called()


def test_a_long_study_from_scratch_points_to_choose(capsys):
    for size, points in [(8, False), (64, True)]:
        with patch("outheads.study.api.run_plan", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            compare((IMAGES[:900], LABELS[:900]), heads=["trained"], size=size, n_jobs=1)
        assert ("choose(source)" in capsys.readouterr().err) == points


def test_the_command_keeps_one_folder_for_every_metric(capsys):
    flags = ["choose", write_table(40), "--arch", "small", "--folds", "2", "--no-fine-tune", "--no-progress"]
    assert main(flags) == main([*flags, "--metric", "log_loss"]) == 0
    [folder] = Path().glob("outheads-study-*")
    assert json.loads((folder / "study.json").read_text())["settings"]["metric"] == "log_loss"
    capsys.readouterr()
    assert main(["predict", str(folder / "model.safetensors"), "data/0.png"]) == 0
    assert capsys.readouterr().out.startswith("file,predicted,confidence")


@pytest.mark.parametrize("metric", ["kappa", "balanced_accuracy"])
def test_a_head_with_a_rule_can_be_fine_tuned(metric):
    pretrained = tiny_net(8, 4)
    nn.init.normal_(pretrained.stem[1].bias)
    study = chosen(graded(90), test=graded(40, seed=1), arch=pretrained, metric=metric, fine_tune=True)
    assert set(study.runs["status"]) == {"ok"}
    assert set(study.runs["frozen"]) == {True, False}


def test_choose_does_not_fine_tune_unless_asked():
    assert choose(TRAIN, test=TEST, arch=net(), progress=False).runs["frozen"].all()


def test_the_defaults_that_help_shows_are_the_true_ones():
    source = graded(60, shares=(0.5, 0.5))
    shown = {name: each.default for name, each in inspect.signature(choose).parameters.items() if name != "source"}
    assert shown["arch"] == "facebook/dinov2-small" and shown["seed"] == 0
    spelled_out = {
        name: value for name, value in shown.items() if value is not None and name not in ("arch", "progress")
    }
    assert chosen(source, **spelled_out).results.manifest.settings == chosen(source).results.manifest.settings


def test_the_seed_draws_the_folds_and_belongs_to_the_study():
    source = graded(60, shares=(0.5, 0.5))
    first, same, other = (chosen(source, heads=["plain"], seed=seed).results.manifest.splits for seed in (1, 1, 2))
    assert first == same != other
    chosen(source, heads=["plain"], seed=1, out="study")
    assert chosen(source, out="study").results.manifest.splits == first
    with pytest.raises(ValueError, match="seed was 1 and is now 2"):
        chosen(source, seed=2, out="study")


@pytest.mark.report
def test_an_unchanged_call_leaves_the_report_alone_and_a_lost_report_is_written_again():
    source, report = graded(60, shares=(0.5, 0.5)), Path("study/report.html")
    chosen(source, heads=["plain"], out="study")
    written = report.stat().st_mtime_ns
    chosen(source, heads=["plain"], out="study")
    assert report.stat().st_mtime_ns == written
    report.unlink()
    chosen(source, heads=["plain"], out="study")
    chosen(source, heads=["plain"], out="study", name="Another name")
    assert "Another name" in report.read_text(encoding="utf-8")
