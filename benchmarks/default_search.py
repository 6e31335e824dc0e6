"""Which head and recipe should be the default for training from scratch?

    python benchmarks/default_search.py DATA benchmarks/results/default_search.csv [ROUND ...]

DATA holds cifar10.npz, cifar100.npz and knee_oa. Their test images are dropped before anything is read. Each seed draws
its own training and validation images from the rest, the same for every candidate. Fits that the file holds already
are skipped. The winner is the finalist whose worst gap to the best plain setting of a set is the smallest.
"""

import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from fitting import read_sets, train_small
from joblib import Parallel, delayed
from torch import Tensor

from outheads import EnsembleHead, RandomHead, Recipe
from outheads.sources.layouts import list_source
from outheads.sources.listing import Listing
from outheads.study.runs import Job

SETS = {  # the source, the image size, the share for validation, and training images a class
    "cifar10": ("cifar10.npz", 32, 0.8, 50),
    "cifar100": ("cifar100.npz", 32, 0.8, 10),
    "knee": ("knee_oa", 48, 1 / 3, None),
    "cifar10-large": ("cifar10.npz", 32, 0.5, 250),
}


def unit_scale(x: Tensor) -> Tensor:
    "α from the feature scale: each image's features, with a root mean square of 1."
    return x / x.square().mean(1, keepdim=True).add(1e-8).sqrt()


class UnitRandom(RandomHead):
    def logits(self, x: Tensor) -> Tensor:
        return super().logits(unit_scale(x))


class UnitEnsemble(EnsembleHead):
    def heads(self, x: Tensor) -> Tensor:
        return super().heads(unit_scale(x))


CALLABLES = {"unit_random": UnitRandom, "unit_ensemble": UnitEnsemble}


class Fit(NamedTuple):
    set: str
    head: str
    lr: float
    wd: float
    schedule: str
    epochs: int
    seed: int


def fits(
    sets: list[str],
    heads: list[str],
    settings: list[tuple[float, float]],
    seeds: list[int],
    schedule: str = "drops",
    epochs: int = 40,
) -> list[Fit]:
    cells = product(seeds, sets, settings, heads)
    return [Fit(name, head, lr, wd, schedule, epochs, seed) for seed, name, (lr, wd), head in cells]


SCREENED = [
    *("trained", "random", "scaled:alpha=0.3", "sparse:q=0.5", "sparse:q=0.9", "sparse:q=0.99", "1to1"),
    *("ensemble:alpha=2", "ensemble:alpha=4", "cosine", "etf", "scaled_block", "three_blocks", *CALLABLES),
]
SMALL = ["cifar10", "cifar100", "knee"]
SETTINGS = [(0.1, 0.0001), (0.1, 0.002), (0.05, 0.002), (0.03, 0.01), (0.02, 0.005), (0.01, 0.02)]
FINALISTS = {
    "trained": [(0.1, 0.0001), (0.05, 0.002), (0.02, 0.005), (0.01, 0.02)],
    "random": [(0.1, 0.0001), (0.05, 0.002), (0.02, 0.005)],
    "unit_random": [(0.01, 0.02)],
    "ensemble:alpha=4": [(0.01, 0.02)],
    "ensemble": [(0.1, 0.0001)],
}
ROUNDS = {
    "heads": fits(["cifar10"], SCREENED, [(0.01, 0.02), (0.05, 0.002)], [0]),
    "settings": [
        *fits(SMALL, ["trained", "random"], SETTINGS, [0]),
        *fits(SMALL, ["ensemble:alpha=4", "unit_random"], [(0.01, 0.02), (0.05, 0.002)], [0]),
    ],
    "schedules": [
        *fits(["cifar10"], ["trained", "random", "ensemble:alpha=4"], [(0.05, 0.002)], [0], epochs=120),
        *fits(["cifar10"], ["trained", "random", "ensemble:alpha=4"], [(0.05, 0.002)], [0], "one_cycle"),
    ],
    "finalists": [
        fit
        for sets, seeds in [(["cifar10-large"], [0]), (SMALL, [0, 1, 2])]
        for head, settings in FINALISTS.items()
        for fit in fits(sets, [head], settings, seeds)
    ],
}


def run(data: Path, fit: Fit) -> dict:
    source, size, share, per_class = SETS[fit.set]
    listing = list_source(data / source)
    pool = Listing(listing.splits["train"], listing.classes)
    recipe = Recipe(schedule=fit.schedule)
    sets = read_sets(pool, size, recipe, valid_pct=share, per_class=per_class, seed=fit.seed)
    job = Job(fit.head, fit.lr, fit.wd, fit.epochs, fit.seed)
    done = train_small(job, sets, recipe, CALLABLES.get(fit.head)).run
    if done.status == "failed":
        raise RuntimeError(f"{fit}: {done.error}")
    scores = {f"valid_{name}": done.valid.get(name) for name in ("accuracy", "kappa", "log_loss")}
    return fit._asdict() | scores | {"seconds": round(done.seconds, 1)}


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:3])
    done = set(pd.read_csv(out)[list(Fit._fields)].itertuples(index=False)) if out.exists() else set()
    wanted = dict.fromkeys(fit for name in sys.argv[3:] or ROUNDS for fit in ROUNDS[name] if fit not in done)
    for row in Parallel(-1, return_as="generator_unordered", batch_size=1)(delayed(run)(data, fit) for fit in wanted):
        pd.DataFrame([row]).round(5).to_csv(out, mode="a", header=not out.exists(), index=False)
