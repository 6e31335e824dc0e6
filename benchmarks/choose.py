"""The committee beside a tuned plain head and scikit-learn's, on each set's own test split.

    python benchmarks/choose.py DATA WORK [SET ...]

WORK is a folder for features. It adds its rows to results/choose.csv.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from choose_cv import chosen
from shared_sets import METRICS
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, log_loss, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import outheads as oh
from outheads.tasks.classification import Classes

RESULTS = Path(__file__).with_name("results") / "choose.csv"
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


def main(data: str, work: str, *names: str) -> None:
    for name in names or METRICS:
        rows = ours(Path(data), Path(work), name)
        tables = [pd.read_csv(RESULTS)] if RESULTS.exists() else []
        table = pd.concat([*tables, pd.DataFrame({"set": name, "metric": METRICS[name]} | row for row in rows)])
        table.drop_duplicates(["set", "metric", "method"], keep="last").round(4).to_csv(RESULTS, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
