"""Quick, seeded versions of the simulations in benchmarks/intervals.py and benchmarks/false_wins.py."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from false_wins import Design, simulate
from intervals import Design as Test
from intervals import coverage

from outheads.evaluation.scored import Scored
from outheads.evaluation.summary import Evaluation
from outheads.tasks.classification import Classes


@pytest.mark.parametrize(
    "test", [Test("binary", 3, 1, 1.0), Test("binary", 10, 2, 1.5), Test("grades", 3, 1, 2.0)], ids=str
)
def test_rare_classes_are_covered_without_much_slack(test):
    metrics = ["balanced_accuracy", "macro_f1", "auc", "sensitivity" if test.task == "binary" else "kappa"]
    found = coverage(test, metrics, sets=150)
    assert found["covered"].min() >= 93 and (found["width"] / found["needed"]).max() < 2.5


def test_the_true_calibration_error_is_covered():
    found = coverage(Test("binary", 50, 1, 1.0), ["calibration_error"], sets=60)
    assert found["covered"].min() >= 93 and found["width"].max() < 0.4


@pytest.mark.parametrize("task", ["binary", "grades", "multilabel", "regression", "masks"])
@pytest.mark.parametrize("seed", range(3))
def test_patients_never_narrow_an_interval(task, seed):
    scored = Test(task, 3, 3, 1.0).draw(np.random.default_rng(seed))
    together, apart = (Evaluation(each).table for each in (scored, replace(scored, groups=[None] * len(scored))))
    assert not (together["low"] > apart["low"] + 1e-12).any() and not (together["high"] < apart["high"] - 1e-12).any()
    assert together.drop(["calibration_intercept", "calibration_slope"], errors="ignore").notna().all(axis=None)


def test_cross_validation_on_labels_without_signal_covers_chance():
    """Without the correction for folds, these predictions are covered too seldom."""
    rng, covered = np.random.default_rng(0), {1: [], 5: []}
    for _ in range(200):
        x, y, fold = rng.normal(size=(100, 10)), rng.integers(2, size=100), np.arange(100) % 5
        similarity = (x @ x.T) * (fold[:, None] != fold)
        y_score = np.eye(2)[(similarity @ (2 * y - 1) > 0).astype(int)]
        for folds, found in covered.items():
            scored = Scored(Classes(("a", "b")), y_score, y, y, [None] * 100, pd.DataFrame(), folds=folds)
            _, low, high = scored.estimate(Classes.metric("accuracy"))
            found.append(low <= 0.5 <= high)
    assert np.mean(covered[1]) < 0.93 <= np.mean(covered[5])


@pytest.mark.parametrize("erratic", [0, 2])
def test_three_seeds_and_an_erratic_head(erratic):
    assert simulate(Design(erratic=erratic, seeds=3, patients=300, studies=600))["false_call"] <= 0.07
