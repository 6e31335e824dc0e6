"""Every full-scale experiment takes a step on tiny data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import IMAGES, LABELS, tiny_net

from outheads import cost, get_head, swap_head
from outheads.cli import main
from outheads.data.demo import write_shapes
from outheads.engine.arms import head_name
from outheads.paper import running
from outheads.paper.experiments import EXPERIMENTS

pytestmark = pytest.mark.filterwarnings("ignore:per_class is")
ROWS = np.concatenate([np.flatnonzero(k == LABELS)[:6] for k in range(5)])
TINY = {"source": (IMAGES[ROWS], LABELS[ROWS]), "size": 16, "epochs": 1, "seeds": 1, "n_jobs": 1, "progress": False}


@pytest.mark.parametrize("name", [name for name, each in EXPERIMENTS.items() if each.show == "scores"])
def test_a_full_scale_experiment_takes_a_step(name):
    """With its own recipe, for one of its heads; and with its own network, if it is the first to have that."""
    experiment = EXPERIMENTS[name]
    heads = [head_name(head) for head in experiment.full["heads"]]
    head = heads[list(EXPERIMENTS).index(name) * 5 % len(heads)]
    changes = TINY | {"heads": [head], "baseline": head, "pretrained": False, "trials": 0, "folds": None}
    if name in ("chaos", "sliver"):
        changes |= {
            "source": write_shapes("ct", patients=5, slices=1),
            "test": write_shapes("sliver", patients=1, seed=1),
        }
    if experiment.over:
        del changes["baseline"]
    if name != next(key for key, each in EXPERIMENTS.items() if each.full.get("arch") == experiment.full["arch"]):
        changes["arch"] = "small"
    summary = running.run_experiment(name, Path("out"), full=True, **changes)
    assert summary[experiment.full.get("metric", "accuracy")].notna().all()
    assert any("paper's" in column for column in summary) == (not experiment.over and name != "tuned")


def test_every_declared_head_fits_a_resnet():
    for head in {head for each in EXPERIMENTS.values() for head in each.full.get("heads", ())}:
        assert get_head(swap_head("small", head, 200)).n_out == 200


def test_the_class_report_and_the_pictures():
    changes = TINY | {"arch": tiny_net, "pretrained": False}
    table = running.run_experiment("class-bias", Path("classes"), full=True, **changes | {"folds": 2})
    assert table.query("head == 'trained'")["paper's weight"].tolist() == [1.9, -1.2, -1.1, -6.1, -3.6]
    running.run_experiment("maximize", Path("pictures"), full=True, **changes)
    assert Path("pictures/figure.png").stat().st_size > 5000


@pytest.mark.slow
def test_from_the_shell(capsys, monkeypatch):
    monkeypatch.setattr(running, "cost", lambda *args, **kwargs: cost(*args, **kwargs | {"steps": 1, "size": 32}))
    assert main(["paper"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(EXPERIMENTS)
    assert main(["paper", "stl"]) == main(["paper", "chaos"]) == 2
    assert main(["paper", "cost", "--out", "cost"]) == 0
    table = pd.read_csv("cost/summary.csv")
    agree = (table["parameters"] / 1e6).round(1) == table["paper's parameters"] / 1e6
    assert table["head"][~agree].tolist() == ["1to1"]  # the paper's 13.5 million is unexplained
