"""Simulate studies, and count how often the intervals miss the truth and how often they find a gain.

    python benchmarks/false_wins.py > benchmarks/results/false_wins.csv

A model is right on an image if a sum of normal terms is positive: the image's difficulty, a part that depends on
the head (by patient, and by image), a part for the run, and noise. Accuracy is about 69%. With `gain` 0 all six
heads are equal over the population, so every call is false. Otherwise one head is better by that many points.
"""

from dataclasses import asdict, dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm

from outheads.evaluation.intervals import Sample, leave_outs
from outheads.evaluation.scored import Scored
from outheads.evaluation.summary import Evaluation
from outheads.study.stats import Scores, differences
from outheads.tasks.classification import Classes

FIXED_VARIANCE = 1 + 0.3**2 + 0.3**2 + 0.5**2


@dataclass(frozen=True)
class Design:
    heads: int = 6
    seeds: int = 5
    folds: int = 1
    patients: int = 500
    images_each: int = 1
    seed_sd: float = 0.04
    erratic: int | None = None  # the head whose runs differ by `erratic_sd`; 0 is the baseline
    erratic_sd: float = 0.25
    tuning_sd: float = 0.0  # of the lasting effect of the settings that a head is tuned to, in each fold
    metric: str = "accuracy"
    rare: float = 0.5  # the share of the second class
    gain: float = 0
    studies: int = 2000


def margins(design: Design, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    "Each run's lead for the right answer `(heads, seeds, images)`, and each head's true accuracy."
    heads, n = design.heads, design.patients * design.images_each
    fold = np.arange(n) * design.folds // n
    run_sd = np.where(np.arange(heads) == design.erratic, design.erratic_sd, design.seed_sd)[:, None, None]
    accuracy = np.full((heads, 1, 1), norm.cdf(0.6 / np.sqrt(FIXED_VARIANCE + design.seed_sd**2)))
    accuracy[1] += design.gain / 100
    spread = np.sqrt(FIXED_VARIANCE + run_sd**2)
    skill = spread * norm.ppf(accuracy) + rng.normal(0, design.tuning_sd, (heads, 1, design.folds))
    by_patient = rng.normal(0, 0.3, (heads, 1, design.patients)).repeat(design.images_each, 2)
    by_run = (run_sd * rng.normal(size=(heads, design.seeds, design.folds)))[..., fold]
    noise = rng.normal(size=n) + rng.normal(0, 0.3, (heads, 1, n)) + rng.normal(0, 0.5, (heads, design.seeds, n))
    return skill[..., fold] + by_patient + by_run + noise, norm.cdf(skill / spread).mean((1, 2))


def draw_labels(design: Design, rng: np.random.Generator) -> np.ndarray:
    n = design.patients * design.images_each
    return rng.integers(5, size=n) if design.metric == "kappa" else (rng.random(n) < design.rare) * 1


def probabilities(lead: np.ndarray, labels: np.ndarray, design: Design) -> np.ndarray:
    if design.metric == "kappa":  # five grades; the less the lead, the further off, away from the nearer end
        off = np.ceil(np.maximum(-lead, 0)).astype(int) * np.where(labels < 3, 1, -1)
        return np.eye(5)[(labels + off).clip(0, 4)]
    second = expit(np.where(labels == 1, lead, -lead))
    return np.stack([1 - second, second], -1)


def simulate(design: Design) -> dict[str, float]:
    """The share of studies with any interval that misses the truth, and in which the better head is found; and the
    median half-width in points."""
    rng, metric, n = np.random.default_rng(0), Classes.metric(design.metric), design.patients * design.images_each
    weights = leave_outs(np.arange(n) // design.images_each)
    folds = np.eye(design.folds)[np.arange(n) * design.folds // n].T * design.folds / n
    both, rows = np.vstack([weights, folds]), []
    for _ in range(design.studies):
        labels = draw_labels(design, rng)
        lead, truth = margins(design, rng)
        if design.metric == "accuracy":  # all runs in one product
            scored = (lead > 0) @ both.T
        else:
            scored = [[metric.function(p, labels, both) for p in probabilities(each, labels, design)] for each in lead]
        arms = {head: Scores(*np.split(np.array(each), [len(weights)], axis=1)) for head, each in enumerate(scored)}
        found = differences(arms, 0, metric, n_groups=design.patients)
        true_gaps = truth - truth[0] if design.metric == "accuracy" else 0 * truth
        missed = any(abs(d.mean - true_gaps[head]) > d.margin() for head, d in found.items())
        rows.append((missed, bool(design.gain) and found[1].clear and found[1].mean > 0, 100 * found[1].margin()))
    missed, hits, widths = np.transpose(rows)
    return {"false_call": missed.mean(), "found": hits.mean(), "half_width": np.median(widths)}


def coverage(design: Design) -> float:
    "How often the interval of one model's own score covers that model's mean score over many test sets."
    return _coverage(
        replace(
            design, heads=2, seeds=1, folds=1, seed_sd=0, erratic=None, tuning_sd=0, gain=0, erratic_sd=0, studies=2000
        )
    )


@cache
def _coverage(design: Design) -> float:
    rng, found = np.random.default_rng(1), []
    patients = np.arange(design.patients * design.images_each) // design.images_each
    task = Classes(tuple("01234" if design.metric == "kappa" else "01"))
    sample = Sample(patients)
    for _ in range(design.studies):
        labels = draw_labels(design, rng)
        p = probabilities(margins(design, rng)[0][0, 0], labels, design)
        scored = Scored(task, p, labels, patients, patients, pd.DataFrame())
        vars(scored).update(patients=patients, sample=sample)  # the same every time
        found.append(Evaluation(scored).score(design.metric))
    values, lows, highs = np.transpose(found)
    return np.mean((lows <= values.mean()) & (values.mean() <= highs))


DESIGNS = {
    "equal heads": Design(studies=3000),
    "a gain of 5": Design(gain=5, studies=3000),
    "a gain of 5, three seeds": Design(gain=5, seeds=3),
    "a gain of 2": Design(gain=2),
    "a gain of 5, 120 images": Design(gain=5, patients=120),
    "a gain of 5, 5 folds of 120 images": Design(gain=5, patients=600, folds=5, seeds=2),
    "a gain of 2, 2,000 images": Design(gain=2, patients=2000, studies=1000),
    "two seeds": Design(seeds=2),
    "two heads": Design(heads=2),
    "two heads, two seeds": Design(heads=2, seeds=2),
    "noisy runs": Design(seed_sd=0.2),
    "noisy runs, three seeds": Design(seed_sd=0.2, seeds=3),
    "an erratic rival": Design(erratic=2),
    "an erratic rival, three seeds": Design(erratic=2, seeds=3),
    "an erratic rival, two seeds": Design(erratic=2, seeds=2),
    "an erratic rival, four seeds": Design(erratic=2, seeds=4),
    "a less erratic rival, three seeds": Design(erratic=2, erratic_sd=0.15, seeds=3),
    "two heads, one erratic, three seeds": Design(heads=2, erratic=1, seeds=3),
    "an erratic rival, and a gain of 5": Design(erratic=2, gain=5),
    "an erratic baseline": Design(erratic=0),
    "an erratic baseline, three seeds": Design(erratic=0, seeds=3),
    "20 patients of 25 images": Design(patients=20, images_each=25),
    "balanced accuracy, 3% rare": Design(metric="balanced_accuracy", rare=0.03, studies=500),
    "kappa": Design(metric="kappa", studies=500),
    "AUC": Design(metric="auc", patients=200, studies=500),
    "AUC, 5% rare": Design(metric="auc", patients=200, rare=0.05, studies=500),
    "5 folds, one seed": Design(folds=5, seeds=1),
    "5 folds, one seed, noisy runs": Design(folds=5, seeds=1, seed_sd=0.2),
    "5 folds, two seeds": Design(folds=5, seeds=2),
    "tuning": Design(tuning_sd=0.05),
    "tuning in each of 5 folds": Design(tuning_sd=0.05, folds=5, seeds=2),
}

if __name__ == "__main__":
    rows = {
        name: asdict(design) | simulate(design) | {"score_covered": coverage(design)}
        for name, design in DESIGNS.items()
    }
    print(pd.DataFrame.from_dict(rows, orient="index").round(4).to_csv(index_label="design"), end="")
