"""Grades, several labels and numbers, through everything that takes a source; and scores by patient."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from fastai.losses import L1LossFlat
from fastai.metrics import mae
from helpers import killed_at_every_checkpoint, quick, tiny_net
from PIL import Image
from sklearn import metrics as sk

from outheads import Study, head_learner, image_dls, open_model
from outheads.cli import main
from outheads.sources import layouts
from outheads.sources.listing import Example, as_listing
from outheads.tasks import kinds
from outheads.tasks.base import Task
from outheads.tasks.metrics import Metric

COLOURS = np.random.default_rng(0).integers(20, 236, size=(160, 3))
PHOTOS = (COLOURS[:, None, None] + np.random.default_rng(1).integers(-20, 20, size=(160, 8, 8, 3))).astype(np.uint8)
LABELS = {
    "grades": np.array(["none", "mild", "severe"])[COLOURS[:, 0] // 86],
    "multilabel": np.array(["|".join(np.array(["red", "green", "blue"])[each > 128]) for each in COLOURS]),
    "regression": (5000 + 10.5 * COLOURS[:, 0]).astype(str),
}
GOOD = {"grades": ("kappa", 0.6), "multilabel": ("auc", 0.9), "regression": ("r2", 0.7)}


def as_table(task):
    Path("data").mkdir()
    for i, photo in enumerate(PHOTOS):
        Image.fromarray(photo).save(f"data/{i}.png")
    pd.DataFrame({"image": [f"{i}.png" for i in range(160)], "label": LABELS[task]}).to_csv(
        "data/labels.csv", index=False
    )
    return "data/labels.csv"


@pytest.mark.parametrize("task", LABELS)
def test_every_paper_head_learns_the_task_and_is_scored_as_scikit_learn_would(task):
    heads = ["scaled", "random", "sparse:q=0.5", "1to1", "ensemble"]
    options = {"task": task, "heads": heads, "per_class": None, "epochs": 8, "seeds": 1, "recipe": "sgd:shift=0"}
    quick((PHOTOS, LABELS[task]), out="study", **options)
    study, (metric, good) = Study.open("study"), GOOD[task]
    assert (study.runs[metric] > good).all(), study.runs[["head", metric, "error"]]
    rows = [int(name[7:-1]) for name in study.results.manifest.test[0].ids]
    learn = study.learner("ensemble", arch=tiny_net)
    p, truth = learn.get_preds(dl=learn.dls.test_dl(PHOTOS[rows]))[0].numpy(), LABELS[task][rows]
    if task == "grades":
        names = ["none", "mild", "severe"]
        expected = sk.cohen_kappa_score(truth, np.array(names)[p.argmax(1)], labels=names, weights="quadratic")
    elif task == "multilabel":
        expected = sk.roc_auc_score([[name in each for name in learn.dls.vocab] for each in truth], p)
    else:
        expected = sk.r2_score(truth.astype(float), p)
    assert study.runs[metric].iloc[-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("task", LABELS)
@pytest.mark.filterwarnings("ignore:load_learner")
def test_fastai_and_the_shell_work_on_the_task(task, capsys):
    dls = image_dls(as_table(task), task="grades" if task == "grades" else None)
    assert dls.train_ds.task.name == task
    learn = head_learner(dls, tiny_net(), "ensemble")
    learn.fit(2)
    dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    learn.export()
    torch.testing.assert_close(load_learner("export.pkl").predict("data/0.png")[2], learn.predict("data/0.png")[2])
    assert main(["train", "data", "--task", task, "--epochs", "2"]) == 0
    assert main(["predict", "model.safetensors", "data/0.png", "--out", "out.csv"]) == 0
    written, (_, _, p) = pd.read_csv("out.csv"), open_model("model.safetensors").predict("data/0.png")
    assert written.iloc[0, -len(p) - 1 : -1].tolist() == pytest.approx(p.tolist(), rel=1e-4, abs=1e-4)


def test_regression_is_in_the_labels_units_throughout_and_can_start_warm():
    dls = image_dls((PHOTOS, LABELS["regression"]), recipe="sgd:shift=0")
    learn = head_learner(dls, tiny_net(), metrics=mae)
    learn.fit(6)
    p, y = learn.get_preds()
    assert y.min() > 5000 and learn.final_record[-1] == pytest.approx(sk.mean_absolute_error(y, p), rel=1e-4)
    warm = head_learner(dls, learn.model, "random", pretrained=True, recipe="finetune")
    assert sk.r2_score(y.numpy(), warm.get_preds()[0].numpy()) > 0.8


def test_a_regression_study_resumes_with_the_scale_of_each_folds_training_labels():
    options = {"source": (PHOTOS, LABELS["regression"]), "folds": 2, "per_class": None, "seeds": 1, "epochs": 2}
    study = quick(**options)
    assert killed_at_every_checkpoint(quick, **options).runs["mae"].equals(study.runs["mae"])
    for train, _, test in study.arms[0].folds:
        assert test.task.mean == pytest.approx(train.labels.double().mean().item())


def test_splits_are_balanced_for_rare_labels_and_for_the_range_of_numbers():
    labels = np.array(["a|b", "a", "b"] * 50 + ["a|rare"] * 10)
    assert image_dls((PHOTOS, labels)).summary().loc["rare"].tolist() == [8, 2]
    values = np.sort(image_dls((PHOTOS, np.arange(160) + 0.5)).valid_ds.labels.flatten())
    assert np.bincount((values // 32).astype(int)).tolist() == [6] * 5


def test_grades_need_an_order():
    words = np.array(["worse", "bad", "fine"])[COLOURS[:, 0] // 86]
    with pytest.raises(ValueError, match="Cannot tell the order"):
        image_dls((PHOTOS, words), task="grades")
    assert list(image_dls((PHOTOS, words), task="grades", classes=["fine", "bad", "worse"]).vocab) == [
        "fine",
        "bad",
        "worse",
    ]


def test_a_patients_images_are_scored_as_one(capsys):
    order = np.argsort(COLOURS[:, 0])
    patients, labels = np.arange(160) // 4, np.arange(160) // 80
    options = {"per_patient": True, "per_class": None, "seeds": 1, "heads": ["trained"]}
    study = quick((PHOTOS[order], labels, patients), **options)
    learn, [test] = study.learner(), study.results.manifest.test
    p, y = learn.get_preds(2)
    means = pd.DataFrame(p.numpy()).assign(y=y.numpy()).groupby(learn.dls[2].dataset.groups).mean()
    assert len(test.ids) == len(means) == 8
    assert study.runs["log_loss"][0] == pytest.approx(sk.log_loss(means["y"], means[[0, 1]]), abs=1e-5)
    with pytest.raises(ValueError, match="no one class"):
        quick((PHOTOS, np.arange(160) % 3, patients), **options)
    with pytest.raises(ValueError, match="needs to know the patients"):
        quick((PHOTOS, labels), **options)


def test_predict_can_give_a_row_for_each_patient():
    as_table("grades")
    assert (
        main(["train", "data", "--epochs", "1"])
        == main(["predict", "model.safetensors", "data", "--out", "a.csv"])
        == 0
    )
    assert main(["predict", "model.safetensors", "data", "--groups", r"(\d)\.png", "--out", "b.csv"]) == 0
    images, patients = pd.read_csv("a.csv"), pd.read_csv("b.csv", index_col="patient").sort_index()
    np.testing.assert_allclose(patients["p(mild)"], images.groupby(images["file"].str[-5])["p(mild)"].mean(), atol=1e-5)


def test_a_new_task_and_a_new_layout_are_a_line_each(monkeypatch):
    class Redness(Task):
        name, metrics = "redness", (Metric("error", lambda p, y, w: w @ abs(p - y)[:, 0], direction=-1),)

        @classmethod
        def from_labels(cls, labels, classes):
            return cls(("red",))

        def target(self, label):
            return np.float32([int(label) / 255])

        def loss(self):
            return L1LossFlat()

    def first_photos(source, options):
        if isinstance(source, int):
            return as_listing({"train": [Example(PHOTOS[i], str(COLOURS[i, 0]), str(i)) for i in range(source)]})

    monkeypatch.setattr(kinds, "TASKS", [*kinds.TASKS, Redness])
    monkeypatch.setattr(layouts, "LAYOUTS", [*layouts.LAYOUTS, first_photos])
    study = quick(150, task="redness", per_class=None, epochs=8, lr=0.02, trials=2, seeds=1, out="study")
    assert study.metric == "error" and study.table["error"].min() < 0.15
    assert Study.open("study").learner(arch=tiny_net).predict(PHOTOS[0])[2].shape == (1,)
