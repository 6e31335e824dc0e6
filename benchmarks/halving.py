"""Does halving keep the settings that are best at full length?

    python benchmarks/halving.py cifar10.npz > benchmarks/results/halving.csv

All nine default trials of the plain head get both the first rung's short fit and the full one, at 100 images a class.
"""

import sys

import pandas as pd
from fitting import read_sets, train_small
from joblib import Parallel, delayed

from outheads import Recipe
from outheads.sources.layouts import list_source
from outheads.study.runs import Job
from outheads.study.search import TUNING_SEED, rates_and_decays, rungs

if __name__ == "__main__":
    listing, recipe = list_source(sys.argv[1]), Recipe()
    sets = read_sets(listing, None, recipe, per_class=100)
    jobs = [
        Job("trained", lr, wd, epochs, TUNING_SEED, 0, False)
        for _, epochs in reversed(rungs(9, recipe.epochs))
        for lr, wd in rates_and_decays(recipe, 9)
    ]
    outcomes = Parallel(-1)(delayed(train_small)(job, sets, recipe) for job in jobs)
    rows = [
        {"lr": o.run.job.lr, "wd": o.run.job.wd, "epochs": o.run.job.epochs, "valid_accuracy": o.run.valid["accuracy"]}
        for o in outcomes
    ]
    print(pd.DataFrame(rows).to_csv(index=False), end="")
