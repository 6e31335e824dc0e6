"""Does halving keep the settings that are best at full length?

    python benchmarks/halving.py cifar10.npz > benchmarks/results/halving.csv

All nine default trials of the plain head get both the first rung's short fit and the full one, at 100 images a class.
"""

import sys

import pandas as pd
from joblib import Parallel, delayed

from outheads import Recipe
from outheads.data.reading import read_sets
from outheads.data.sources.layouts import list_source
from outheads.data.splits import split
from outheads.engine.plan import TUNING_SEED, Job, rates_and_decays, rungs
from outheads.study.runs import Setup, advance

if __name__ == "__main__":
    listing, recipe = list_source(sys.argv[1]), Recipe()
    setup = Setup(read_sets(split(listing, per_class=100), listing.classes, None), "small", False, False, recipe)
    jobs = [
        Job("trained", lr, wd, epochs, TUNING_SEED, 0, False)
        for _, epochs in reversed(rungs(9, recipe.epochs))
        for lr, wd in rates_and_decays(recipe, 9)
    ]
    outcomes = Parallel(-1)(delayed(advance)(setup.for_job(job), job, seconds=float("inf")) for job in jobs)
    rows = [
        {"lr": o.job.lr, "wd": o.job.wd, "epochs": o.job.epochs, "valid_accuracy": o.record["valid"]["accuracy"]}
        for o in outcomes
    ]
    print(pd.DataFrame(rows).to_csv(index=False), end="")
