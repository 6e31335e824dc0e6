"""Fine-tune DINOv2-small under the committee, and in the same way under one plain head that trains too.

    python benchmarks/committee_tuning.py DATA [SET ...]

Each seed draws its own fifth of the 600 training images for validation, and its own batches. Both heads get the same
images at 112 pixels, low-rank updates, optimiser, epochs and guard. Grades are decided by cuts that are fitted on the
validation images. `frozen, all images` is the committee that `choose` gives, which needs no validation set.
Rows are added to results/committee_tuning.csv.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.learner import Learner
from fastai.torch_core import set_seed
from shared_sets import METRICS
from sklearn.metrics import accuracy_score, cohen_kappa_score, log_loss

import outheads as oh
from outheads.heads.decisions import ByCuts
from outheads.recipes import BACKBONE, choose_recipe
from outheads.training.tuning import LowRankTuning, low_rank_splitter

RESULTS, SIZE = Path(__file__).with_name("results") / "committee_tuning.csv", 112
Rows = Iterator[dict[str, Any]]


def score(name: str, labels: np.ndarray, predicted: np.ndarray) -> float:
    if METRICS[name] == "kappa":
        return cohen_kappa_score(labels, predicted, weights="quadratic")
    return accuracy_score(labels, predicted)


def scores(name: str, learn: Learner) -> dict[str, float]:
    (valid, valid_labels), (test, labels) = (learn.get_preds(dl=dl) for dl in learn.dls.loaders[1:])
    valid, valid_labels, test = (each.as_subclass(torch.Tensor) for each in (valid, valid_labels, test))
    decide = ByCuts.fitted(torch.ones(1), valid.double(), valid_labels) if METRICS[name] == "kappa" else None
    predicted = decide(test) if decide else test.argmax(1)
    return {"value": score(name, labels.numpy(), predicted.numpy()), "log_loss": log_loss(labels.numpy(), test.numpy())}


def tuned(source: Path, name: str, seed: int) -> Rows:
    for head in "committee", "plain":
        set_seed(seed)
        task = "grades" if METRICS[name] == "kappa" else None
        dls = oh.image_dls(source, size=SIZE, bs=16, seed=seed, task=task, progress=False)
        recipe = choose_recipe(None, dls.suggested, pretrained=True, head="committee").but(keep_best=False)
        learn = oh.head_learner(dls, BACKBONE, head, recipe=recipe)
        if head == "plain":
            learn.splitter, learn.opt = low_rank_splitter, None
            learn.add_cbs([LowRankTuning(), oh.KeepBest()])
        with learn.no_bar(), learn.no_logging():
            if head == "committee":
                yield {"seed": seed, "model": "frozen committee"} | scores(name, learn)
            began = time.process_time()
            learn.fit(recipe.epochs)
            seconds = round(time.process_time() - began)
            yield {"seed": seed, "model": f"tuned {head}", "cpu_seconds": seconds} | scores(name, learn)


def frozen(source: Path, name: str) -> Rows:
    features = oh.embed(source, size=SIZE, progress=False)
    table = pd.read_csv(source)
    is_test = np.isin(
        [Path(each).name for each in features.ids],
        table[table["split"] == "test"].iloc[:, 0].map(lambda each: Path(each).name),
    )
    train, test = features[~is_test], features[is_test]
    fitted = oh.CommitteeClassifier(metric=METRICS[name]).fit(train, train.labels)
    value, loss = score(name, test.labels, fitted.predict(test)), log_loss(test.labels, fitted.predict_proba(test))
    yield {"seed": 0, "model": "frozen, all images", "value": value, "log_loss": loss}


def main(data: str, *names: str) -> None:
    for seed in None, 0, 1, 2:
        for name in names or ("knee_oa", "solar", "blood"):
            source = Path(data, name, "labels.csv")
            for row in frozen(source, name) if seed is None else tuned(source, name, seed):
                earlier = pd.read_csv(RESULTS) if RESULTS.exists() else None
                table = pd.concat([earlier, pd.DataFrame([{"set": name, "metric": METRICS[name]} | row])])
                table.drop_duplicates(["set", "seed", "model"], keep="last").round(4).to_csv(RESULTS, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
