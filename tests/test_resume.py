"""Nothing is lost: interruptions, full disks, dying workers, and what earlier releases stored."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from collections import deque
from dataclasses import replace
from functools import update_wrapper
from pathlib import Path
from uuid import uuid4

import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from fastai.callback.core import Callback
from fastai.learner import load_learner
from helpers import IMAGES, LABELS, assert_same_numbers, killed_at_every_checkpoint, quick, tiny_net
from joblib import parallel_config
from released import cut_study
from torch import nn

from outheads import RECIPES, Recipe, Study, compare
from outheads.study import prepare, search, settings, trained
from outheads.study.store import Store, locked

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
        {"epochs": 5},
        {"recipe": "adam"},
        {"recipe": Recipe(schedule="plateau", lr=1e-30), "epochs": 19, "heads": ["ensemble"]},
        {"recipe": "finetune", "pretrained": True},
        {"recipe": "refine", "pretrained": True},
        {"recipe": replace(RECIPES["finetune"], optimizer="sgd")},
    ],
)
def test_a_study_that_is_killed_after_every_epoch_gives_the_same_numbers(options):
    options = {"heads": ["dropout"], "baseline": "ensemble", "seeds": 1} | options
    whole = quick(**options)
    assert set(whole.runs["status"]) == {"ok"}
    assert_same_numbers(killed_at_every_checkpoint(quick, **options), whole)


class Average(Callback):
    """Ends each fit with the mean of the weights after its epochs. It starts afresh in `before_fit`."""

    def before_fit(self):
        self.sums, self.count = [torch.zeros_like(p) for p in self.model.parameters()], np.zeros(1)

    def after_epoch(self):
        self.sums = [total + p.detach() for total, p in zip(self.sums, self.model.parameters(), strict=True)]
        self.count = self.count + 1

    def after_fit(self):
        for p, total in zip(self.model.parameters(), self.sums, strict=True):
            p.data.copy_(total / self.count.item())

    def state_dict(self):
        return {"sums": self.sums, "count": self.count}

    def load_state_dict(self, state):
        self.sums, self.count = state["sums"], state["count"]


@pytest.mark.parametrize("options", [{}, {"recipe": "finetune", "pretrained": True}], ids=["one phase", "two"])
def test_a_callback_with_a_state_dict_survives_a_kill(options):
    options = {"heads": ["trained"], "seeds": 1} | options
    whole = quick(cbs=Average(), **options)
    assert whole.runs["log_loss"][0] != quick(**options).runs["log_loss"][0]
    assert_same_numbers(killed_at_every_checkpoint(quick, cbs=Average(), **options), whole)
    with pytest.raises(ValueError, match="begun with cbs"):
        quick(out="killed", **options)
    with pytest.raises(ValueError, match=r"cbs was \['Average'\] and is now \['Callback'\]"):
        quick(out="killed", cbs=Callback(), **options)


class Diary(Callback):
    """Writes down each epoch's learner, in a file, since it may be in another process. It has no state to save."""

    def __init__(self, path):
        self.file = path

    def before_fit(self):
        self.token = uuid4().hex

    def after_epoch(self):
        with self.file.open("a") as file:
            print(self.token, id(self.learn), len(list(self.file.parent.glob("study/checkpoints/*.s*"))), file=file)


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.slow
def test_a_fit_keeps_its_learner_between_checkpoints(n_jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(trained, "CHECKPOINT_SECONDS", 0)
    quick(cbs=Diary(tmp_path / "diary"), heads=["trained"], seeds=1, epochs=4, n_jobs=n_jobs, out="study")
    tokens, learners, checkpoints = zip(
        *map(str.split, Path("diary").read_text(encoding="utf-8").splitlines()), strict=True
    )
    assert len(set(tokens)) == len(set(learners)) == 1 and checkpoints == ("0", "1", "1", "1")
    for worker in psutil.Process().children():  # one that dies while it is idle is replaced
        if "LokyProcess" in " ".join(worker.cmdline()):
            worker.kill()


def test_what_a_call_leaves_out_comes_from_the_study(monkeypatch):
    source = IMAGES[:300], LABELS[:300]
    given = {"heads": ["1to1"], "seeds": 1, "trials": 2, "epochs": 2, "per_class": 5, "folds": 2, "metric": "kappa"}
    first = compare(source, out="study", n_jobs=1, size=9, flip=False, **given)
    before = Store(Path("study")).runs()
    # As a later release might have it:
    monkeypatch.setitem(RECIPES, "sgd", Recipe(lr=0.3, bs=8, zoom=0.2))
    monkeypatch.setattr(settings, "PAPER_HEADS", ("random",))
    monkeypatch.setattr(prepare, "read_folds", None)
    for arguments in (given, {}):
        assert_same_numbers(compare(source, out="study", n_jobs=1, **arguments), first)
    assert Store(Path("study")).runs() == before


def test_what_a_study_cannot_store_is_asked_for_by_name():
    quick(test=(IMAGES[300:350], LABELS[300:350]), out="study", seeds=1, epochs=1)
    with pytest.raises(ValueError, match="begun with source and test and arch, which it does not store"):
        compare(out="study")


def test_a_state_that_cannot_be_stored_is_refused_at_the_start():
    class Recent(Callback):
        def state_dict(self):
            return {"losses": deque()}

    with pytest.raises(ValueError, match="state_dict of Recent will not do: a deque cannot be stored"):
        quick(cbs=Recent())


@pytest.mark.parametrize("pattern", ["runs/*.json", "runs/*.safetensors", "models/*", "checkpoints/*"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], None], ids=["cut short", "deleted"])
@pytest.mark.filterwarnings("ignore:This study began")
def test_a_damaged_run_is_done_again(pattern, damage):
    path = min(Path(shutil.copytree(STORED / "cut-1", "study")).glob(pattern))
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(Study.open("study").curves)
        study = cut_study(out="study", seeds=2)
    assert not damage or any(f"run {path.stem} is damaged" in str(each.message) for each in caught)
    expected = [run["log_loss"] for run in json.loads((STORED / "expected/cut-1.json").read_text())["finished"]]
    assert study.runs["log_loss"].tolist() == pytest.approx(expected, abs=0.03)
    assert all(Store(Path("study")).has_model(job) for job in study.results.deciding.values())


def test_a_named_recipe_stays_what_it_was(monkeypatch):
    first = quick(out="study", recipe="digits", seeds=1)
    monkeypatch.setitem(RECIPES, "digits", Recipe(lr=0.3))
    assert_same_numbers(quick(out="study", recipe="digits", seeds=1), first)
    with pytest.raises(ValueError, match="optimizer was 'sgd' and is now 'adam'"):
        quick(out="study", recipe="adam")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_the_same_call_carries_on_after_a_failed_write(error, monkeypatch):
    real, writes, seen = os.fsync, iter(range(10**6)), []

    def sometimes(descriptor):
        if next(writes) % 17 == 16:
            raise error
        real(descriptor)

    monkeypatch.setattr(trained, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", sometimes)
    for breaks in range(30):  # noqa: B007
        try:
            study = quick(out="study", **TUNED)
            break
        except type(error):
            broken = Study.open("study")
            finished = broken.runs["status"] == "ok"
            assert broken.runs["accuracy"].notna().equals(finished), "a run has a score if and only if it is done"
            assert finished.all() or f"{(~finished).sum()} runs are not finished" in str(broken), str(broken)
            seen.append(int(finished.sum()))
    monkeypatch.undo()
    assert breaks > 2 and seen == sorted(seen) and seen[0] < seen[-1], "what was finished stays finished"
    assert_same_numbers(study, quick(**TUNED))


@pytest.mark.slow
def test_the_same_call_carries_on_after_kill_9():
    code = f"import helpers; helpers.quick(out='study', n_jobs=2, **{TUNED})"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
    env["OUTHEADS_CHECKPOINT_SECONDS"] = "0"
    child = subprocess.Popen([sys.executable, "-c", code], env=env)
    try:
        deadline = time.monotonic() + 200
        while not list(Path().glob("study/checkpoints/*.safetensors")):
            assert child.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        with pytest.raises(BlockingIOError, match="Another process is running"), locked(Path("study")):
            pass
        workers = [each for each in psutil.Process(child.pid).children() if "LokyProcess" in " ".join(each.cmdline())]
    finally:
        child.kill()
        child.wait()
    assert len(workers) == 2
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        assert time.monotonic() < deadline, "the workers outlive their parent"
        time.sleep(0.1)
    assert "pending" in set(Study.open("study").runs["status"])
    assert_same_numbers(quick(out="study", **TUNED), quick(**TUNED))
    assert not list(Path().glob("study/checkpoints/*.safetensors"))


def test_more_seeds_and_heads_reuse_what_is_done():
    first = quick(out="study", trials=2, seeds=1)
    before = Store(Path("study")).runs()
    study = quick(out="study", trials=2, seeds=2, heads=["ensemble", "sparse"])
    after = Store(Path("study")).runs()
    assert len(after) > len(before) and all(after[key] == run for key, run in before.items())  # wall times too
    assert_same_numbers(study, quick(trials=2, seeds=2, heads=["ensemble", "sparse"]))
    assert_same_numbers(quick(out="study", trials=2, seeds=1), first)


def test_other_data_settings_or_files_in_the_folder_are_refused():
    quick(out="study", seeds=1)
    before = {path: path.read_bytes() for path in Path("study").rglob("*.*")}
    with pytest.raises(ValueError, match="epochs was 3 and is now 4"):
        quick(out="study", epochs=4)
    with pytest.raises(ValueError, match=r"size was \(8, 8\) and is now \(9, 9\)"):
        quick(out="study", size=9)
    with pytest.raises(ValueError, match="there were 300 examples and are now 310"):
        quick((IMAGES[:310], LABELS[:310]), out="study")
    with pytest.raises(ValueError, match="the images, labels or split differ"):
        quick((255 - IMAGES[:300], LABELS[:300]), out="study")
    with pytest.raises(ValueError, match="the code or weights of trained have changed"):
        quick(out="study", arch=update_wrapper(lambda: tiny_net(80), tiny_net))
    assert before == {path: path.read_bytes() for path in Path("study").rglob("*.*")}
    with pytest.raises(FileExistsError, match="not a study"):
        quick(out="study/runs")
    Path("study/study.json").write_text('{"format": 99}', encoding="utf-8")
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


@pytest.mark.slow
def test_a_dask_cluster_with_a_worker_that_dies(tmp_path, monkeypatch):
    saved, save = [], Store.save
    monkeypatch.setattr(Store, "save", lambda store, outcome: saved.append(outcome.run.status) or save(store, outcome))
    monkeypatch.setattr(trained, "CHECKPOINT_SECONDS", 0)
    heads = [mortal(tmp_path / "died", once=True)]
    cluster = LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster), parallel_config(backend="dask"):
        study = quick(heads=heads, arch="small", seeds=1, n_jobs=None)
    assert (tmp_path / "died").exists() and set(study.runs["status"]) == {"ok"}
    assert "running" in saved, "checkpoints come back to this process"
    assert_same_numbers(study, quick(heads=heads, arch="small", seeds=1))


@pytest.mark.slow
def test_a_run_that_always_kills_its_process_fails_alone_and_is_retried(tmp_path):
    options = {"heads": [mortal(tmp_path / "died", once=False)], "arch": "small", "seeds": 1, "out": "study"}
    assert quick(**options, n_jobs=2).runs["status"].tolist() == ["ok", "failed"]
    assert quick(**options).runs["status"].tolist() == ["ok", "ok"]


def test_a_stored_study_opens_whole_and_carries_on(monkeypatch):
    monkeypatch.setattr(search, "rates_and_decays", lambda recipe, n: [(0.123, 0.0)] * n)  # as a later release might
    shutil.copytree(STORED / "study-1", "study")
    study, expected = Study.open("study"), json.loads((STORED / "expected.json").read_text())
    assert study.runs["accuracy"].tolist() == expected["accuracy"] and len(study.trials) == 12
    assert study.table["difference"].iloc[-1] < study.table["high"].iloc[-1] <= expected["high"]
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


def test_another_function_under_a_metrics_name_is_refused():
    def by(sign, higher=True):
        def merit(y, p):
            return sign * p[np.arange(len(y)), y].mean()

        merit.greater_is_better = higher
        return quick(out="study", metric=merit, seeds=1, epochs=1)

    assert_same_numbers(by(1), by(1))
    for other in [(-1,), (1, False)]:
        with pytest.raises(ValueError, match="metric merit have changed"):
            by(*other)


def test_a_study_from_before_an_option_carries_on_with_its_default():
    first = quick(out="study", seeds=1, epochs=1, groups=re.compile(r"\d\]"))
    stored = json.loads(Path("study/study.json").read_text(encoding="utf-8"))
    del stored["settings"]["frozen"]
    Path("study/study.json").write_text(json.dumps(stored), encoding="utf-8")
    assert_same_numbers(quick(out="study", seeds=1, epochs=1, groups=re.compile(r"\d\]")), first)


def test_the_demo_carries_on_with_a_recipe_that_flips():
    call = {"recipe": Recipe(epochs=1), "heads": ["trained"], "size": 8, "seeds": 1, "trials": 0, "n_jobs": 1}
    assert_same_numbers(compare(out="study", **call), compare(out="study", **call))
