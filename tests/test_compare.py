"""compare and the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import tiny_net
from PIL import Image
from torch import nn

from outheads import Recipe, compare
from outheads.cli import main
from outheads.data.sources import digits

IMAGES, LABELS = digits()


def quick(source=(IMAGES[:300], LABELS[:300]), **kwargs):
    return compare(source, **{"arch": tiny_net, "epochs": 3, "seeds": 2, "n_jobs": 1, "progress": False} | kwargs)


def test_the_table_sums_up_the_runs():
    state = torch.get_rng_state()
    study = quick(heads=["trained", "ensemble", "random_block:block=block"], seeds=3, out="results")
    assert torch.equal(torch.get_rng_state(), state)
    runs = pd.read_csv("results/runs.csv")
    assert runs["head"].unique().tolist() == ["trained", "ensemble:alpha=1.0", "random_block:block=block"]
    scores = runs["accuracy"].to_numpy().reshape(3, 3)
    assert len(set(scores[0])) > 1, "seeds must differ"
    expected = [scores.mean(1), scores.std(1, ddof=1), (scores - scores[0]).mean(1)]
    np.testing.assert_allclose(study.table[["accuracy", "accuracy_sd", "gain"]].T, expected, atol=1e-12)
    assert Image.open("results/accuracy.png").width > 500


def test_runs_are_paired_and_do_not_depend_on_the_workers():
    heads = ["trained", "scaled:alpha=1", "dropout:p=0"]  # three spellings of one model
    runs = quick(heads=heads, arch="small").runs
    assert runs.groupby("seed")["accuracy"].nunique().tolist() == [1, 1]
    parallel = quick(heads=heads[:1], arch="small", n_jobs=2).runs
    if torch.get_num_threads() == 1:
        assert parallel["accuracy"].tolist() == runs["accuracy"][:2].tolist()
    assert parallel["status"].tolist() == ["ok", "ok"]


def test_the_test_set_plays_no_part_in_training():
    right, wrong = (
        quick(heads="trained", epochs=10, test=(IMAGES[300:500], (LABELS[300:500] + k) % 10)).runs for k in (0, 1)
    )
    assert right["valid_accuracy"].tolist() == wrong["valid_accuracy"].tolist()
    assert right["accuracy"].min() > 0.3 > wrong["accuracy"].max()


def test_failed_runs_are_reported_and_the_rest_go_on():
    class Fragile(nn.Linear):
        def forward(self, x):
            if self.training:
                raise RuntimeError("<out of memory>")
            return super().forward(x)

    study = quick(heads=[Fragile, "trained"])
    assert study.table["failed"].tolist() == [2, 0]
    assert "Fragile, seed 1, failed: RuntimeError: <out of memory>" in str(study)
    assert "&lt;out of memory&gt;" in study._repr_html_()
    study = quick(heads=["trained"], recipe=Recipe(lr=1e30), out="results")
    assert "0 of 2" in str(study) and "diverged" in str(study)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing"], "missing does not exist"),
        (["--heads", "ensamble"], "Did you mean 'ensemble'"),
        (["--arch", "resnet-18"], "Did you mean 'resnet18'"),
        (["--pretrained"], "no pretrained weights"),
        (["--seeds", "0"], "seeds must be"),
        (["--epochs", "0"], "epochs must be"),
        (["--size", "0"], "size must be"),
        (["--per-class", "-1"], "per_class must be"),
        (["--n-jobs", "0"], "n_jobs must be"),
        (["--trials", "4"], "Use trials=0"),
        (["."], "inside the data folder"),
        (["--arch", "squeezenet1_1", "--no-pretrained", "--size", "8"], "does not run on inputs"),
    ],
)
def test_bad_flags_fail_before_anything_is_written(flags, message, capsys):
    assert main(["compare", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_earlier_results_are_never_overwritten(capsys):
    flags = ["compare", "--heads", "random", "--epochs", "1", "--seeds", "1"]
    assert main(flags) == main(flags) == 0
    assert sorted(p.name for p in Path().iterdir()) == ["outheads-results", "outheads-results-2"]
    assert main([*flags, "--out", "outheads-results"]) == 2
    assert "already holds results" in capsys.readouterr().err
