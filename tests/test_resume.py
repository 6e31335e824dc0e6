"""Nothing is lost: interruptions, full disks, dying workers, and what earlier releases stored."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import update_wrapper
from pathlib import Path

import pytest
import torch
from distributed import Client, LocalCluster
from fastai.learner import load_learner
from helpers import IMAGES, LABELS, assert_same_numbers, quick, tiny_net
from joblib import parallel_config
from torch import nn

from outheads import RECIPES, Recipe, Study
from outheads.engine import plan, pool
from outheads.engine.store import Store, locked

STORED = Path(__file__).with_name("stored")
TUNED = {"heads": ["dropout"], "trials": 4, "epochs": 4}


@pytest.fixture(autouse=True)
def _one_thread():
    """As in a worker, since the number of threads changes how sums are rounded."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 10},
        {"recipe": "adam"},
        {"recipe": Recipe(schedule="plateau", lr=1e-30), "epochs": 19},
        {"recipe": "finetune", "pretrained": True},
        {"recipe": replace(RECIPES["finetune"], optimizer="sgd")},
    ],
)
def test_stretches_of_one_epoch_give_the_same_numbers(options, monkeypatch):
    options = {"heads": ["dropout"], "baseline": "ensemble", "seeds": 1} | options
    whole = quick(**options)
    monkeypatch.setattr(pool, "STRETCH_SECONDS", 0)
    assert set(whole.runs["status"]) == {"ok"}
    assert_same_numbers(quick(**options), whole)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_the_same_call_carries_on_after_a_failed_write(error, monkeypatch):
    real, writes = os.fsync, iter(range(10**6))

    def sometimes(descriptor):
        if next(writes) % 17 == 16:
            raise error
        real(descriptor)

    monkeypatch.setattr(pool, "STRETCH_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", sometimes)
    for breaks in range(30):  # noqa: B007
        try:
            study = quick(out="study", **TUNED)
            break
        except type(error):
            assert "No verdict" not in str(Study.open("study"))  # a broken study opens too
    monkeypatch.undo()
    assert breaks > 2
    assert_same_numbers(study, quick(**TUNED))


def test_the_same_call_carries_on_after_kill_9():
    code = f"import helpers, outheads.engine.pool as p; p.STRETCH_SECONDS = 0; helpers.quick(out='study', **{TUNED})"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
    child = subprocess.Popen([sys.executable, "-c", code], env=env)
    try:
        deadline = time.monotonic() + 200
        while not list(Path().glob("study/checkpoints/*.safetensors")):
            assert child.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        with pytest.raises(BlockingIOError, match="Another process is running"), locked(Path("study")):
            pass
    finally:
        child.kill()
        child.wait()
    assert "pending" in set(Study.open("study").runs["status"])
    assert_same_numbers(quick(out="study", **TUNED), quick(**TUNED))
    assert not list(Path().glob("study/checkpoints/*.safetensors"))


def test_more_seeds_and_heads_reuse_what_is_done():
    first = quick(out="study", trials=2, seeds=1)
    before = Store(Path("study")).results()
    study = quick(out="study", trials=2, seeds=2, heads=["ensemble", "sparse"])
    assert before.items() < Store(Path("study")).results().items()  # the same wall times: none was run again
    assert_same_numbers(study, quick(trials=2, seeds=2, heads=["ensemble", "sparse"]))
    assert_same_numbers(quick(out="study", trials=2, seeds=1), first)


def test_other_data_settings_or_files_in_the_folder_are_refused():
    quick(out="study", seeds=1)
    before = {path: path.read_bytes() for path in Path("study").rglob("*.*")}
    with pytest.raises(ValueError, match="epochs was 3 and is now 4"):
        quick(out="study", epochs=4)
    with pytest.raises(ValueError, match="the images, labels or split differ"):
        quick((255 - IMAGES[:300], LABELS[:300]), out="study")
    with pytest.raises(ValueError, match="the network of trained has changed"):
        quick(out="study", arch=update_wrapper(lambda: tiny_net(80), tiny_net))
    assert before == {path: path.read_bytes() for path in Path("study").rglob("*.*")}
    with pytest.raises(FileExistsError, match="not a study"):
        quick(out="study/runs")
    Path("study/study.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        Study.open("study")


def mortal(flag, *, once):
    """A plain head that kills the worker that trains it: the first time, or always."""
    parent = os.getpid()

    class Mortal(nn.Linear):
        def forward(self, x):
            if self.training and os.getpid() != parent and not (once and flag.exists()):
                flag.touch()
                os._exit(1)
            return super().forward(x)

    return Mortal


def test_a_dask_cluster_with_a_worker_that_dies(tmp_path):
    heads = [mortal(tmp_path / "died", once=True)]
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster), parallel_config(backend="dask"):
        study = quick(heads=heads, arch="small", trials=2, n_jobs=None)
    assert (tmp_path / "died").exists() and set(study.runs["status"]) == {"ok"}
    assert_same_numbers(study, quick(heads=heads, arch="small", trials=2))


def test_a_run_that_always_kills_its_process_fails_alone_and_is_retried(tmp_path):
    options = {"heads": [mortal(tmp_path / "died", once=False)], "arch": "small", "seeds": 1, "out": "study"}
    assert quick(**options, n_jobs=2).runs["status"].tolist() == ["ok", "failed"]
    assert quick(**options).runs["status"].tolist() == ["ok", "ok"]


def test_a_stored_study_opens_whole_and_carries_on(monkeypatch):
    monkeypatch.setattr(plan, "rates_and_decays", lambda recipe, n: [(0.123, 0.0)] * n)  # as a later release might
    shutil.copytree(STORED / "study-1", "study")
    study, expected = Study.open("study"), json.loads((STORED / "expected.json").read_text())
    assert study.runs["accuracy"].tolist() == expected["accuracy"] and len(study.trials) == 12
    assert study.table["high"].iloc[-1] == pytest.approx(expected["high"], abs=0.01)
    assert study.learner("ensemble", arch=tiny_net).predict(IMAGES[0])[2].tolist() == pytest.approx(
        expected["p"], abs=1e-4
    )
    more = quick(out="study", trials=4, epochs=15, seeds=3, recipe="digits")
    assert more.runs.query("seed < 2")["accuracy"].tolist() == expected["accuracy"]


def test_a_stored_exported_learner_opens():
    expected = json.loads((STORED / "expected.json").read_text())
    assert load_learner(STORED / "learner-1.pkl").predict(IMAGES[0])[2].tolist() == pytest.approx(
        expected["exported"], abs=1e-4
    )
