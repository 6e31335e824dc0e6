"""Quick, seeded versions of the simulations in benchmarks/intervals.py and benchmarks/false_wins.py."""

import pytest
from false_wins import Design, simulate
from intervals import Ranked, Stated, covered


@pytest.mark.parametrize("metric", ["auc", "average_precision"])
@pytest.mark.parametrize("model", [Ranked((100, 10), 0.95), Ranked((100, 5), 0.9), Ranked((60, 8, 8), 0.98)])
def test_few_positives_are_covered(model, metric):
    assert covered(model, metric, sets=300)["covered"] >= 93


@pytest.mark.parametrize("model", [Stated(200), Stated(200, spread=12), Stated(100, 4, boldness=3)])
def test_the_true_calibration_error_is_covered(model):
    found = covered(model, "calibration_error", sets=100)
    assert found["covered"] >= 93 and found["width"] < 40


@pytest.mark.parametrize("erratic", [0, 2])
def test_three_seeds_and_an_erratic_head(erratic):
    assert simulate(Design(erratic=erratic, seeds=3, patients=300, studies=600))["false_call"] <= 0.07
