"""Does the default recipe come within a point of a tuned plain head, on sets that it was not chosen on?

    python benchmarks/default_check.py DATA benchmarks/results [SET ...]

DATA holds imagenette and cub20. The plain head gets `compare`'s nine trials, each at full length and with two seeds,
and keeps the best on validation data. Every candidate is then tested with eight new seeds.
A set's rows replace its old ones in default_check_runs.csv.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from fitting import read_sets, train_small
from joblib import Parallel, delayed

from outheads import Recipe
from outheads.data.demo import digits
from outheads.data.sets import ImageSet
from outheads.evaluation.intervals import leave_outs
from outheads.sources.layouts import list_source
from outheads.study.runs import Job, Outcome
from outheads.study.search import TUNING_SEED, rates_and_decays
from outheads.tasks.classification import Classes

SETS = {"digits": (16, 10), "imagenette": (48, None), "cub20": (48, None)}  # the size, and training images a class
UNTUNED = {
    "plain, default": ("trained", 0.02, 0.005),
    "random, paper": ("random", 0.1, 0.0001),
    "plain, paper": ("trained", 0.1, 0.0001),
    "ensemble, paper": ("ensemble", 0.1, 0.0001),
}
SEEDS, EPOCHS = range(100, 108), 40


def train(sets: list[ImageSet], recipe: Recipe, jobs: list[Job]) -> list[Outcome]:
    calls = (delayed(train_small)(job, sets, recipe) for job in jobs)
    outcomes = Parallel(-1, batch_size=1)(calls)
    if unscored := [outcome.run for outcome in outcomes if outcome.run.status != "ok"]:
        raise RuntimeError(f"{unscored[0].job}: {unscored[0].error or 'diverged'}")
    return outcomes


def table(outcomes: list[Outcome]) -> pd.DataFrame:
    rows = [
        o.run.job.as_json() | {"valid_accuracy": o.run.valid["accuracy"], "seconds": o.run.seconds} for o in outcomes
    ]
    return pd.DataFrame(rows).drop(columns=["fold", "final"])


def check(data: Path, name: str) -> pd.DataFrame:
    "A row for every fit on the set `name`: the tuning trials, and each candidate's test runs."
    (size, per_class), recipe = SETS[name], Recipe(flip=name != "digits")
    listing = list_source(digits() if name == "digits" else data / name)
    sets = read_sets(listing, size, recipe, per_class=per_class, need_test=True)
    test = sets[2]
    jobs = [
        Job("trained", *each, EPOCHS, TUNING_SEED + i, 0, False) for each in rates_and_decays(recipe, 9) for i in (0, 1)
    ]
    runs = {"trial": table(train(sets, recipe, jobs))}
    best = runs["trial"].groupby(["lr", "wd"], sort=False)["valid_accuracy"].mean().idxmax()
    metric, weights = Classes.metric("accuracy"), leave_outs(test.ids)
    for candidate, settings in ({"plain, tuned": ("trained", *map(float, best))} | UNTUNED).items():
        outcomes = train(sets, recipe, [Job(*settings, EPOCHS, seed, 0, True) for seed in SEEDS])
        draws = np.array([metric.function(o.tensors["test"].numpy(), test.labels.numpy(), weights) for o in outcomes])
        runs[candidate] = table(outcomes).assign(accuracy=draws[:, 0])
    return pd.concat(runs, names=["candidate"]).reset_index(0)


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:3])
    path = out / "default_check_runs.csv"
    for name in sys.argv[3:] or SETS:
        rows = check(data, name)
        rows.insert(0, "set", name)
        others = [pd.read_csv(path).query("set != @name")] if path.exists() else []
        pd.concat([*others, rows.round(5)]).to_csv(path, index=False)
