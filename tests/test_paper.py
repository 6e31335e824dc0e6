"""Every full-scale experiment takes a step on tiny data."""

import io
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from helpers import IMAGES, LABELS, tiny_net
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from outheads import cost, get_head, swap_head
from outheads.cli import main
from outheads.data.demo import write_shapes
from outheads.paper import running
from outheads.paper.experiments import EXPERIMENTS
from outheads.sources import named
from outheads.study.trainer import Trainee, head_name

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
    summary = running.run_experiment(name, Path("out"), full=True, refit=False, **changes)
    assert summary[experiment.full.get("metric", "accuracy")].notna().all()
    assert any("paper's" in column for column in summary) == (not experiment.over and name != "tuned")
    assert "not trained on" in Path("out/departures.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["cifar100", "chaos"])
def test_at_full_scale_every_training_image_is_trained_on_and_no_test_image(name, monkeypatch):
    fits = []

    def watched(trainee, sets, recipe, *args, **kwargs):
        fits.append((set(sets[0].ids), set(sets[1].ids), recipe.schedule))
        return learner(trainee, sets, recipe, *args, **kwargs)

    learner = Trainee.learner
    monkeypatch.setattr(Trainee, "learner", watched)
    changes = TINY | {"heads": ["trained"], "arch": tiny_net, "bs": 4}
    if name == "chaos":
        changes |= {"source": write_shapes("ct", patients=5, slices=1), "arch": "unet:width=4,depth=1"}
    summary = running.run_experiment(name, Path("out"), full=True, **changes)
    (train, valid, first), (everything, test, second) = fits[-2:]
    assert everything == train | valid and not everything & test and (first, second) == ("plateau", "drops")
    metric = EXPERIMENTS[name].full.get("metric", "accuracy")
    refitted = pd.read_csv("out/results.csv").query("setting == 'all images'")
    assert summary[f"{metric}, all images"].tolist() == pytest.approx(refitted[metric].tolist(), abs=1e-5)
    assert "You set bs=4" in Path("out/departures.txt").read_text(encoding="utf-8")


def test_cars196_is_fetched_with_its_labels(monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"label": {"_type": "ClassLabel", "names": ["Volvo", "Audi"]}}

    def served(repo, name, *, repo_type, local_dir):
        Image.fromarray(IMAGES[len(name)]).save(file := io.BytesIO(), "PNG")
        table = pyarrow.table({"image": [{"bytes": file.getvalue(), "path": None}], "label": [int("00001" in name)]})
        (local_dir / "data").mkdir(parents=True, exist_ok=True)
        about = {"huggingface": json.dumps({"info": {"features": features}})}
        parquet.write_table(table.replace_schema_metadata(about), local_dir / name)

    monkeypatch.setattr(named, "fastai_path", lambda _: Path("home"))
    monkeypatch.setattr(named, "hf_hub_download", Mock(side_effect=LocalEntryNotFoundError("no route")))
    with pytest.raises(ConnectionError, match="Could not download cars196"):
        named.list_named("cars196")
    monkeypatch.setattr(named, "hf_hub_download", served)
    splits = named.list_named("cars196").splits
    assert [[example.label for example in splits[split]] for split in ("train", "test")] == [["Volvo", "Audi"]] * 2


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
