"""Options together: every pair of their values meets in some study, and every route to one number agrees."""

import html
import random
import re
from itertools import combinations, product
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from torch import nn

from outheads import Study, choose, compare, evaluate, predict, to_onnx
from outheads.study.settings import Settings, not_for
from outheads.utils.arguments import SWITCH, options_of

pytestmark = [pytest.mark.report, pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")]

LABELS = {
    "binary": ["healthy", "ill", "healthy"],
    "classes": ["cat", "dog", "fox"],
    "grades": ["0", "1", "2"],
    "multilabel": ["a", "a|b", "b|c"],
    "regression": None,
}
METRICS = {
    "binary": ["accuracy", "balanced_accuracy", "auc"],
    "classes": ["accuracy", "macro_f1", "log_loss"],
    "grades": ["kappa", "balanced_accuracy", "auc"],
    "multilabel": ["auc", "macro_f1", "exact_match"],
    "regression": ["mae", "rmse", "r2"],
}
POSITIVES = {"binary": "healthy", "classes": "fox", "grades": "1 or above"}

# `metric` and `positive` stand for one that suits the task.
VALUES = {
    "task": list(LABELS),
    "metric": [0, 1, 2],
    "folds": [None, 2],
    "seed": [None, 1],
    "groups": [None, False],
    "sensitivity": [None, 0.875],
    "positive": [None, True],
    "out": [None, "study"],
    "class_weights": [None, "balanced"],
    "frozen": [None, True],
    "covariates": [None, ("age", "eye")],
}
# Masks and volumes meet the options that they take in test_choose_masks.py and test_choose_bags.py.
# These change how images are found or a network is trained, and not how predictions become numbers.
ELSEWHERE = {
    *("classes", "images", "file_col", "label_col", "split_col", "skip_broken", "test", "masks", "per_class", "name"),
    *("arch", "heads", "baseline", "size", "seeds", "trials", "pretrained", "warm_start", "recipe", "epochs", "lr"),
    *("wd", "bs", "flip", "precision", "cbs", "augment", "loss", "memory", "n_jobs", "progress", "greater_is_better"),
    *("copies", "same_scale", "slices"),
}


def factors():
    """A new switch of `Settings` joins by itself. Any other new option is a `KeyError` until it has values here."""
    options = {name: each for name, each in options_of(Settings).items() if name not in ELSEWHERE}
    found = {
        name: [None, True] if each.metadata["metavar"] == SWITCH else VALUES[name] for name, each in options.items()
    }
    return found | {"command": ["choose", "compare"]}


def is_valid(case):
    task = case["task"]
    return not (
        any(case.get(name) for name in not_for(case["command"]))
        or (case["per_patient"] and case["groups"] is False)
        or (case["covariates"] and case["fine_tune"])
        or ((case["sensitivity"] or case["positive"]) and task not in POSITIVES)
        or (case["sensitivity"] and task != "binary" and not case["positive"])
        or (case["class_weights"] and task in ("multilabel", "regression"))
    )


def pairwise(seed=0):
    """Few valid cases, among which every pair of values that can go together does."""
    names = factors()
    cases = [dict(zip(names, values, strict=True)) for values in product(*names.values())]
    cases = [(case, set(combinations(case.items(), 2))) for case in cases if is_valid(case)]
    random.Random(seed).shuffle(cases)
    missing = set().union(*(pairs for _, pairs in cases))
    while missing:
        case, pairs = max(cases, key=lambda each: len(each[1] & missing))
        missing -= pairs
        yield case


def write_table(task, n_patients=66, first=0, folder="data"):
    """Two noisy images of each patient, whose stripes tell the label about two times in three."""
    rng, rows = np.random.default_rng(first), []
    Path(folder).mkdir()
    for patient, i in product(range(first, first + n_patients), range(2)):
        level = patient % 3
        label = LABELS[task][level] if LABELS[task] else level + patient / 200
        strength = (label == "ill") * 2 if task == "binary" else level
        pixels = rng.normal(110, 25, (8, 8)) + 3 * strength * (-1) ** np.arange(8)[:, None]
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{folder}/{len(rows)}.png")
        about = {"patient_id": f"p{patient}", "eye": "LR"[i], "age": 40 + 5 * level + 7 * patient % 23}
        rows.append({"image": f"{len(rows)}.png", "label": label} | about)
    table = pd.DataFrame(rows).assign(split=np.where(np.arange(len(rows)) < 90, "train", "test"))
    table.drop(columns=["split"] * bool(first)).to_csv(f"{folder}/labels.csv", index=False)
    return f"{folder}/labels.csv"


def network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


def run(case):
    options, task = {name: value for name, value in case.items() if value is not None}, case["task"]
    options |= {"task": task.replace("binary", "classes"), "metric": METRICS[task][case["metric"]]}
    if case["positive"]:
        options["positive"] = POSITIVES[task]
    options |= {"arch": network, "n_jobs": 1, "progress": False}
    if options.pop("command") == "choose":
        return choose(write_table(task), **options)
    trained = {} if case["frozen"] else {"heads": ["random"], "epochs": 2, "seeds": 1, "trials": 0, "lr": 0.01}
    return compare(write_table(task), **options | trained)


def by_scikit_learn(rows, metric, case):
    p, labels, predicted = rows.filter(like="p("), rows["label"], rows["predicted"]
    names = [name[2:-1] for name in p]
    if case["task"] == "multilabel":
        labels, predicted = (
            each.fillna("").str.get_dummies().reindex(columns=names, fill_value=0) for each in (labels, predicted)
        )
    if metric == "auc" and case["task"] == "binary":
        return sk.roc_auc_score(labels == "ill", p["p(ill)"])
    if metric == "auc" and case["positive"]:
        return sk.roc_auc_score(labels != "0", p["p(1)"] + p["p(2)"])
    return {
        "accuracy": lambda: sk.accuracy_score(labels, predicted),
        "exact_match": lambda: sk.accuracy_score(labels, predicted),
        "balanced_accuracy": lambda: sk.balanced_accuracy_score(labels, predicted),
        "macro_f1": lambda: sk.f1_score(labels, predicted, average="macro"),
        "kappa": lambda: sk.cohen_kappa_score(labels, predicted, weights="quadratic"),
        "auc": lambda: sk.roc_auc_score(labels, p, multi_class="ovr"),
        "log_loss": lambda: sk.log_loss(labels, p.div(p.sum(axis=1), axis=0)),
        "mae": lambda: sk.mean_absolute_error(labels, predicted),
        "rmse": lambda: sk.root_mean_squared_error(labels, predicted),
        "r2": lambda: sk.r2_score(labels, predicted),
    }[metric]()


def check_the_score(study, case):
    score, metric = study.score, study.results.ranking
    assert score.low <= score.value <= score.high
    assert score.value == pytest.approx(by_scikit_learn(study.predictions, study.metric, case), abs=1e-5)
    assert tuple(study.evaluate().table.loc[study.metric]) == score
    if study.predictions.get("arm", study.predictions["head"]).nunique() == 1:
        row = study.table[study.table["arm"] == study.decision.nested[0].arm].iloc[-1]
        assert row[study.metric] == pytest.approx(score.value)
    sentence = f"{metric.title} is {metric.show(score.value)}"
    assert sentence in study.verdict
    assert ("87.5%" in study.verdict) == bool(case["sensitivity"])
    if case["covariates"]:
        assert tuple(study.added_value.loc["both"])[:3] == score
    if case["out"]:
        assert sentence in html.unescape(Path("study/report.html").read_text(encoding="utf-8"))
        stored = pd.read_csv(
            "study/predictions.csv", dtype={"label": str, "predicted": str} if LABELS[case["task"]] else None
        )
        assert by_scikit_learn(stored, study.metric, case) == pytest.approx(score.value, abs=1e-5)
        assert Study.open("study").score == score
        assert Path("study/model.safetensors").exists() == (case["command"] == "choose")


def check_the_model(study, case):
    learn = Study.open("study").learner(arch=network) if case["out"] else study.learner()
    groups = {"groups": False} if case["groups"] is False else {}
    if not case["folds"]:  # then the model is the one that was scored
        again = evaluate(learn, "data/labels.csv", **groups)
        pd.testing.assert_frame_equal(again.table, study.evaluate().table, rtol=1e-3, atol=1e-3)

    outside = evaluate(learn, write_table(case["task"], 6, first=100, folder="new"), per_patient=False, **groups)
    rows, table = predict(learn, "new/labels.csv", per_patient=False), pd.read_csv("new/labels.csv")
    numbers = rows.filter(regex=r"^p\(|^value").to_numpy()
    assert numbers == pytest.approx(outside.scored.y_score, abs=1e-5)

    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    outputs = []
    for file, age, eye in zip(rows["file"], table["age"], table["eye"], strict=True):
        others = {"age": np.float32([age]), "eye": [eye]} if case["covariates"] else {}
        outputs.append(session.run(None, {"image": np.array(Image.open(file))[..., None]} | others))
    assert np.stack([each[0] for each in outputs]) == pytest.approx(numbers, abs=1e-4)
    if LABELS[case["task"]]:
        assert rows["predicted"].tolist() == outside.predictions["predicted"].tolist()
        assert np.array_equal(np.stack([each[1] for each in outputs]), outside.scored.y_pred)
    if case["sensitivity"]:
        assert float(re.search(r"threshold of (\S+) for", study.verdict)[1]) == pytest.approx(outside.threshold, 1e-3)


def name_of(case):
    return ",".join(f"{name}={value}" for name, value in case.items() if value is not None)


@pytest.mark.parametrize("case", list(pairwise()), ids=name_of)
def test_every_route_gives_the_same_numbers(case):
    study = run(case)
    check_the_score(study, case)
    check_the_model(study, case)


def test_the_model_is_saved_before_the_report_is_drawn(monkeypatch):
    monkeypatch.setattr("outheads.study.api.write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        choose(write_table("binary"), arch=network, sensitivity=0.9, out="study", progress=False)
    assert Path("study/model.safetensors").exists()
