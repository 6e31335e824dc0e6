"""Simulate studies, and count how often the intervals declare a win.

    python benchmarks/false_wins.py > benchmarks/results/false_wins.csv

A model is right on an image if a sum of normal terms is positive: the image's difficulty, a part that depends on
the head (by patient, and by image), a part for the seed, and noise. Accuracy is about 69%. With `gain` 0 all six
heads are equal over the population, so every win is false. Otherwise one head is better by that many points.
"""

import numpy as np
import pandas as pd
from scipy.stats import norm

from outheads.study import stats
from outheads.tasks.classes import Classes


def simulate(
    *, seeds: int, patients: int, images_each: int, seed_sd: float, gain: float, studies: int
) -> dict[str, float]:
    """The share of studies with a false win, with any false verdict, and in which the better head is found."""
    rng, n = np.random.default_rng(0), patients * images_each
    weights, labels = stats.resamples(np.repeat(np.arange(patients), images_each).tolist()), np.ones(n, int)
    spread, skill = np.sqrt(1 + 0.3**2 + 0.3**2 + 0.5**2 + seed_sd**2), np.full((6, 1, 1), 0.6)
    skill[1] = spread * norm.ppf(norm.cdf(0.6 / spread) + gain / 100)
    counts = np.zeros(3)
    for _ in range(studies):
        by_head = rng.normal(0, 0.3, (6, 1, patients)).repeat(images_each, 2) + rng.normal(0, 0.3, (6, 1, n))
        by_run = rng.normal(0, seed_sd, (6, seeds, 1)) + rng.normal(0, 0.5, (6, seeds, n))
        right = (skill + rng.normal(size=n) + by_head + by_run > 0).astype(int)
        baseline, *heads = (
            stats.resampled(Classes.metric("accuracy"), list(np.eye(2)[head]), labels, weights) for head in right
        )
        gaps = [stats.difference(head, baseline, n_groups=patients, n_rivals=5) for head in heads]
        false = [d for d in gaps[bool(gain) :] if d.clear]
        counts += any(d.mean > 0 for d in false), bool(false), bool(gain) and gaps[0].clear and gaps[0].mean > 0
    return dict(zip(("false_win", "false_verdict", "found"), counts / studies, strict=True))


if __name__ == "__main__":
    usual = {"seeds": 5, "patients": 500, "images_each": 1, "seed_sd": 0.04, "gain": 0, "studies": 1000}
    changes: list[dict] = [
        {},
        {"seeds": 2},
        {"seeds": 3, "seed_sd": 0.2},
        {"seed_sd": 0.2},
        {"patients": 20, "images_each": 25},
    ]
    changes += [{"gain": gain, "patients": n, "studies": 200} for n in (500, 2000) for gain in (2, 5, 10)]
    rows = [usual | change | simulate(**usual | change) for change in changes]
    print(pd.DataFrame(rows).to_csv(index=False), end="")
