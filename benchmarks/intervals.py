"""Draw test sets for models whose true scores are known, and count how often `evaluate`'s intervals hold them.

python benchmarks/intervals.py > benchmarks/results/intervals.csv

`given` is the percentage of sets for which the score is printed, `covered` that of their intervals that hold the truth,
and `width` their median width. `needed` is the width of the range into which 95% of the scores fall: about what an
interval would be if the truth were known.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from outheads.evaluation.scored import Scored
from outheads.evaluation.summary import Evaluation
from outheads.tasks.classification import Classes, Grades
from outheads.tasks.multilabel import MultiLabel
from outheads.tasks.regression import Regression
from outheads.tasks.segmentation import Masks


@dataclass(frozen=True)
class Design:
    "A model and its test set. Half of the variance of an image's noise is its patient's."

    task: str
    rarest: int  # patients in the rarest class; for regression and masks, in all
    images: int = 1  # of each patient
    signal: float = 2.0  # how far the right class's logit is ahead, in standard deviations of the noise

    def draw(self, rng: np.random.Generator, times: int = 1) -> Scored:
        task, y_score, y_true = getattr(self, self.task)(rng, times)
        patients = np.arange(len(y_true)) // self.images
        return Scored(task, y_score, y_true, patients, patients.astype(str), pd.DataFrame())

    def noise(self, rng: np.random.Generator, n: int, k: int) -> np.ndarray:
        shared = rng.normal(size=(n // self.images, k)).repeat(self.images, 0)
        return (shared + rng.normal(size=(n, k))) / np.sqrt(2)

    def labels(self, others: list[int], times: int) -> np.ndarray:
        counts = [max(n, self.rarest) for n in others] + [self.rarest]
        return np.arange(len(counts)).repeat(np.multiply(counts, times * self.images))

    def _classes(self, rng: np.random.Generator, others: list[int], times: int) -> tuple:
        y, k = self.labels(others, times), len(others) + 1
        logits = self.signal * (self.noise(rng, len(y), k) + self.signal * np.eye(k)[y])
        return Classes(tuple(map(str, range(k)))), softmax(logits, 1), y

    def binary(self, rng: np.random.Generator, times: int) -> tuple:
        return self._classes(rng, [100], times)

    def classes(self, rng: np.random.Generator, times: int) -> tuple:
        return self._classes(rng, [15] * 9, times)

    def grades(self, rng: np.random.Generator, times: int) -> tuple:
        y = self.labels([60, 40, 30, 20], times)
        seen = y[:, None] + self.noise(rng, len(y), 1) * 1.5 / self.signal
        return Grades(tuple("01234")), softmax(-(((seen - np.arange(5)) * self.signal / 1.5) ** 2) / 2, 1), y

    def multilabel(self, rng: np.random.Generator, times: int) -> tuple:
        y = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 1]])[self.labels([50, 30, 20], times)]
        logits = self.signal * (self.noise(rng, len(y), 3) + self.signal * (y - 0.5))
        return MultiLabel(tuple("abc")), expit(logits), y.astype(float)

    def regression(self, rng: np.random.Generator, times: int) -> tuple:
        n = self.rarest * times * self.images
        y = rng.normal(size=(n // self.images, 1)).repeat(self.images, 0)
        return Regression(("value",)), y + self.noise(rng, n, 1) / self.signal, y

    def masks(self, rng: np.random.Generator, times: int) -> tuple:
        n = self.rarest * times * self.images
        counts = np.full((n, 2, 3), 1000.0)  # pixels in both masks, in the predicted one and in the true one
        counts[:, 1, 0] *= expit(self.signal + 0.6 * self.noise(rng, n, 1)[:, 0])
        return Masks(("background", "organ")), counts, np.zeros(n, int)


def true_scores(design: Design, metrics: list[str], examples: int = 100_000) -> np.ndarray:
    rng = np.random.default_rng(1)
    huge = design.draw(rng, examples // len(design.draw(rng)))
    huge.sample.blocks = 2  # its intervals are not needed
    return np.array([Evaluation(huge).score(metric).value for metric in metrics])


def coverage(design: Design, metrics: list[str] | None = None, sets: int = 500) -> pd.DataFrame:
    "A row for each of `metrics`; by default, for all that an evaluation prints."
    rng = np.random.default_rng(0)
    metrics = metrics or [metric.name for metric in Evaluation(design.draw(rng)).metrics]
    truth = true_scores(design, metrics)
    evaluations = (Evaluation(design.draw(rng)) for _ in range(sets))
    values, lows, highs = np.transpose([[each.score(name) for name in metrics] for each in evaluations], (2, 0, 1))
    columns = {
        "truth": truth,
        "given": 100 * (~np.isnan(values)).mean(0),
        "covered": 100 * np.where(np.isnan(values), np.nan, (lows <= truth) & (truth <= highs)).T,
        "width": np.nanmedian(highs - lows, axis=0),
        "needed": np.subtract(*np.nanquantile(values, [0.975, 0.025], axis=0)),
    }
    columns["covered"] = pd.DataFrame(columns["covered"]).mean(axis=1).to_numpy()
    return pd.DataFrame(columns, pd.Index(metrics, name="metric"))


SIGNALS = {"binary": (1.0, 2.0)} | dict.fromkeys(["classes", "grades", "multilabel", "regression", "masks"], (1.5,))
DESIGNS = [Design(task, *each) for task in SIGNALS for each in product((3, 10, 50), (1, 4), SIGNALS[task])]

if __name__ == "__main__":
    tables = {tuple(vars(design).values()): coverage(design) for design in DESIGNS}
    print(pd.concat(tables, names=list(vars(DESIGNS[0]))).round(3).to_csv(), end="")
