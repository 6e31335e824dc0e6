"""`choose` beside what a user would pick instead, on the same splits.

    python benchmarks/choose.py ours|stock|autogluon DATA WORK [SET ...]

DATA holds the sets of choose_cv.py. WORK is a folder for features and predictions. Each command adds its rows to
results/choose.csv. AutoGluon pins its own torch, so its predictions are made by choose_autogluon.py, in an environment
of its own. A method whose predictions are in WORK already is only scored.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from choose_autogluon import table_of
from choose_cv import METRICS, chosen
from fastai.vision.all import ImageDataLoaders, Resize, set_seed, vision_learner
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, log_loss, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import outheads as oh
from outheads.tasks.classification import Classes

RESULTS = Path(__file__).with_name("results") / "choose.csv"
STOCK_SIZES = {"cub20": 160, "knee_oa": 128, "solar": 160}
SCORERS = {
    "accuracy": "accuracy",
    "kappa": make_scorer(cohen_kappa_score, weights="quadratic"),
    "balanced_accuracy": make_scorer(balanced_accuracy_score),
}
Rows = Iterator[dict[str, Any]]


def score(metric: str, labels: Any, predicted: Any) -> float:
    names, index = np.unique(np.concatenate([labels, predicted]), return_inverse=True)
    return Classes.metric(metric)(np.eye(len(names))[index[len(labels) :]], index[: len(labels)])


def logistic(study: oh.Study, metric: str) -> dict[str, float]:
    "scikit-learn on the class token, tuned for the same metric and weighted if that helps it."
    arm = study.arms[0]
    features, (fit, _, _, test) = arm.embeddings()[0].features.layer("own"), arm.data.folds[0]
    weights = "balanced" if metric == "balanced_accuracy" else None
    search = LogisticRegressionCV(scoring=SCORERS[metric], class_weight=weights, max_iter=1000)
    model = make_pipeline(StandardScaler(), search).fit(features[fit.rows], fit.ds.labels)
    labels, p = test.ds.labels.numpy(), model.predict_proba(features[test.rows])
    return {"value": score(metric, labels, p.argmax(1)), "log_loss": log_loss(labels, p, labels=model.classes_)}


def ours(data: Path, work: Path, name: str) -> Rows:
    study = chosen(work, data / name if name == "cub20" else data / name / "labels.csv", metric=METRICS[name])
    assert study.best == "committee", study.verdict
    plain, committee = study.table.to_dict("records")
    gap = {"gain": committee["difference"], "gain_low": committee["low"], "gain_high": committee["high"]}
    weights = study.members.groupby("evidence")["weight"].sum().to_dict()
    yield {"method": "committee", **study.score._asdict(), "log_loss": committee["log_loss"]} | gap | weights
    yield {"method": "plain", "value": plain[study.metric], "log_loss": plain["log_loss"]}
    yield {"method": "LogisticRegressionCV"} | logistic(study, study.metric)


def fine_tuned(folder: Path, size: int) -> pd.DataFrame:
    "Test predictions of `vision_learner(...).fine_tune(4)`."
    began, table = time.process_time(), table_of(folder)
    set_seed(0)
    train, test = table[table["split"] == "train"], table[table["split"] == "test"]
    dls = ImageDataLoaders.from_df(train, folder, valid_pct=0.2, seed=0, item_tfms=Resize(size), num_workers=0)
    learn = vision_learner(dls, "resnet18.a1_in1k")
    with learn.no_bar():
        learn.fine_tune(4)
        probabilities, _ = learn.get_preds(dl=dls.test_dl(test))
    predicted = [dls.vocab[k] for k in probabilities.argmax(1).tolist()]
    return test[["file", "label"]].assign(predicted=predicted, cpu_seconds=round(time.process_time() - began, 1))


def scored(path: Path, name: str, method: str) -> Rows:
    table = pd.read_csv(path)
    yield {"method": method, "value": score(METRICS[name], table["label"], table["predicted"])}


def stock(data: Path, work: Path, name: str) -> Rows:
    if not (path := work / f"stock-{name}.csv").exists():
        fine_tuned(data / name, STOCK_SIZES[name]).to_csv(path, index=False)
    return scored(path, name, "fastai")


def autogluon(data: Path, work: Path, name: str) -> Rows:
    return scored(work / f"autogluon-{name}.csv", name, "AutoGluon")


def main(command: str, data: str, work: str, *names: str) -> None:
    for name in names or METRICS:
        rows = {"ours": ours, "stock": stock, "autogluon": autogluon}[command](Path(data), Path(work), name)
        tables = [pd.read_csv(RESULTS)] if RESULTS.exists() else []
        table = pd.concat([*tables, pd.DataFrame({"set": name, "metric": METRICS[name]} | row for row in rows)])
        table.drop_duplicates(["set", "metric", "method"], keep="last").round(4).to_csv(RESULTS, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
