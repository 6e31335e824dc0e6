"""Compare a head with itself under other seeds, on real runs. Every call is then a false one.

    python benchmarks/self_comparison.py cifar10.npz > benchmarks/results/self_comparison.csv

The plain head is trained with many seeds on CIFAR-10, 20 images a class for 10 epochs. The runs are dealt out at
random as six "heads", 500 times, each time on another sample of the test images. The deals share their runs, so the
rate is less certain than 500 studies would make it.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from fitting import train_small

from outheads import RECIPES
from outheads.data.corpus import Corpus
from outheads.data.reader import Framing
from outheads.data.splits import Splitting, draw_folds
from outheads.evaluation.intervals import leave_outs
from outheads.sources.layouts import list_source
from outheads.sources.listing import Listing
from outheads.study.runs import Job
from outheads.study.stats import Scores, differences
from outheads.tasks.classification import Classes

RECIPE = RECIPES["sgd_plain"]


def predictions(listing: Listing, folds: int | None, seeds: int) -> list[tuple[np.ndarray, np.ndarray]]:
    "For each fold, the probabilities `(seeds, images, classes)` and the labels."
    corpus, found = Corpus.read(listing, Framing.of((32, 32), RECIPE)), []
    splitting = Splitting(per_class=20, folds=folds, need_test=True, valid_pct=0.02)
    for sets in corpus.sets(draw_folds(corpus.members(), splitting)):
        jobs = [Job("trained", RECIPE.lr, RECIPE.wd, 10, seed, final=True) for seed in range(seeds)]
        runs = [train_small(job, sets, RECIPE).tensors["test"].double().numpy() for job in jobs]
        found.append((np.stack(runs), sets[2].labels.numpy()))
    return found


def false_calls(folds: list[tuple[np.ndarray, np.ndarray]], seeds: int, name: str) -> float:
    rng, metric, calls, each = np.random.default_rng(0), Classes.metric(name), [], 500 // len(folds)
    weights = np.vstack([leave_outs(np.arange(500), 100), np.eye(len(folds)).repeat(each, 1) / each])
    for _ in range(500):
        dealt, rows = rng.permutation(len(folds[0][0]))[: 6 * seeds], rng.permutation(len(folds[0][1]))[:each]
        runs = np.concatenate([p[dealt][:, rows] for p, _ in folds], axis=1)
        labels = np.concatenate([y[rows] for _, y in folds])
        scored = np.array([metric.function(p, labels, weights) for p in runs]).reshape(6, seeds, -1)
        arms = {head: Scores(*np.split(own, [101], axis=1)) for head, own in enumerate(scored)}
        calls.append(any(d.clear for d in differences(arms, 0, metric, n_groups=500).values()))
    return np.mean(calls)


if __name__ == "__main__":
    listing = list_source(sys.argv[1])
    single = predictions(listing, None, 60)
    folded = predictions(replace(listing, examples=listing.splits["train"][::5]), 5, 18)
    designs = [("one split", single, 5), ("one split", single, 2), ("5 folds", folded, 2), ("5 folds", folded, 1)]
    rows = [
        {"design": design, "seeds": seeds} | {name: false_calls(runs, seeds, name) for name in ("accuracy", "log_loss")}
        for design, runs, seeds in designs
    ]
    print(pd.DataFrame(rows).to_csv(index=False), end="")
