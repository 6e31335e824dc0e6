"""Fine-tuning that does not end below its start."""

import json
import shutil
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.data.block import CategoryBlock
from fastai.learner import Learner, load_learner
from helpers import (
    IMAGES,
    LABELS,
    assert_same_numbers,
    block_dls,
    changed,
    killed_at_every_checkpoint,
    quick,
    snapshot,
    tiny_net,
)

from outheads import KeepBest, Study, head_learner, image_dls, refine
from outheads.tasks.metrics import Metric


@pytest.fixture(scope="module")
def body():
    torch.manual_seed(0)
    learn = head_learner(image_dls((IMAGES[600:1200], LABELS[600:1200]), recipe="digits", progress=False), tiny_net())
    learn.fit(3)
    return learn.model


@pytest.fixture
def learn(body):
    return head_learner(image_dls((IMAGES[:150], LABELS[:150]), flip=False, progress=False), deepcopy(body))


@pytest.mark.parametrize(
    "scores, direction, best",
    [([5, 1, 2, 3], 1, 0), ([1, 5, 2, 3], 1, 1), ([1, 5, 2, 5], 1, 3), ([3, 2, 1, float("nan")], -1, 2)],
)
def test_the_best_of_the_start_and_each_epoch_is_kept(learn, scores, direction, best):
    states, given = [snapshot(learn.model)], iter(scores)
    metric = Metric("given", lambda *_: [next(given)], direction)
    learn.fit(3, cbs=[KeepBest(metric), Callback(after_epoch=lambda cb: states.append(snapshot(cb.model)))])
    assert [not changed(learn.model, state) for state in states] == [i == best for i in range(4)]


def test_the_default_guards_fine_tune_and_gives_way(learn, capsys):
    start = snapshot(learn.model)
    learn.fine_tune(1, 100.0)
    assert not changed(learn.model, start) and "back to the weights after 0" in capsys.readouterr().out
    learn.export()
    assert load_learner("export.pkl").predict(IMAGES[0])[0] == learn.predict(IMAGES[0])[0]
    learn.fit_one_cycle(1, 1.0, cbs=SaveModelCallback())
    assert changed(learn.model, start)


def test_weights_that_another_callback_leaves_are_validated_too(learn):
    spoil = Callback(after_fit=lambda cb: cb.model.fc.weight.data.zero_())
    refine(learn, 1, cbs=spoil)
    assert learn.model.fc.weight.any()


def test_anyones_loaders_go_by_the_loss(body):
    learn = Learner(block_dls(IMAGES[:80, ..., None].repeat(3, 3), LABELS[:80], CategoryBlock), deepcopy(body))
    start = learn.validate()[0]
    learn.fit(2, 10.0, cbs=KeepBest())
    assert learn.validate()[0] == start
    learn.fit(2, 1e-3, cbs=KeepBest(), reset_opt=True)
    assert learn.validate()[0] < start
    with pytest.raises(ValueError, match="only with image_dls"):
        learn.fit(1, cbs=KeepBest("kappa"))


@pytest.mark.parametrize("recipe", [None, "refine"])
def test_a_study_keeps_its_start_through_a_kill(body, recipe):
    call = partial(quick, arch=body, heads=["trained"], seeds=1, epochs=2, recipe=recipe, flip=False, lr=1.0)
    study = call()
    assert study.runs["valid_accuracy"][0] > 0.7 > study.curves["valid_accuracy"].max()
    assert_same_numbers(study, killed_at_every_checkpoint(call))
    assert "before its first step included" in study.methods


def test_a_study_keeps_the_best_by_its_deciding_metric(body):
    def misses(y, p):
        return (p.argmax(1) != y).mean()

    study = quick(
        arch=body, heads=["trained"], seeds=1, epochs=2, recipe="refine", lr=1.0, metric=misses, greater_is_better=True
    )
    assert study.runs["valid_accuracy"][0] == study.curves["valid_accuracy"].min() < 0.7


def test_a_study_from_before_the_guard_opens_without_it():
    shutil.copytree(Path(__file__).with_name("stored") / "tuned-cut-3", "study")
    assert Study.open("study").results.manifest.settings.training.keep_best
    manifest = json.loads(Path("study/study.json").read_text(encoding="utf-8"))
    del manifest["settings"]["keep_best"]
    Path("study/study.json").write_text(json.dumps(manifest), encoding="utf-8")
    assert not Study.open("study").results.manifest.settings.training.keep_best
