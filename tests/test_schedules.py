"""The paper's optimisers and plateau against torch's own."""

import random
import warnings
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.tracker import ReduceLROnPlateau
from fastai.learner import ValueMetric
from fastai.optimizer import SGD, Adam, ranger
from fastai.test_utils import synth_learner
from helpers import tiny_net
from torch.testing import assert_close

from outheads import PlateauCallback, head_learner
from outheads.training.schedules import RecipeSchedule, torch_adam, torch_sgd


@pytest.mark.parametrize(
    ("recipe", "kind", "settings"),
    [
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("sgd_finetune", torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
        ("adam", torch.optim.Adam, {"lr": 1e-3}),
    ],
)
def test_recipes_equal_torch_step_for_step(dls, recipe, kind, settings):
    learn = head_learner(dls, tiny_net(), "trained", recipe=recipe)
    model = deepcopy(learn.model)
    opt = kind(model.parameters(), weight_decay=1e-4, **settings)

    def follow(cb):
        opt.param_groups[0]["lr"] = settings["lr"] * 0.1 ** ((cb.epoch >= 7) + (cb.epoch >= 9))
        opt.zero_grad()
        F.cross_entropy(model(cb.x), cb.y).backward()
        opt.step()
        assert_close(list(model.parameters()), list(cb.model.parameters()), atol=1e-7, rtol=1e-5)

    learn.fit(10, cbs=Callback(after_step=follow))
    assert learn.train_iter == 30 and len(opt.state) == len(list(model.parameters()))


def torch_rates(start, scores, mode="min", **kwargs):
    opt = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in start])
    scheduler, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, mode, **kwargs), []
    for score in scores:
        rates.append([group["lr"] for group in opt.param_groups])
        scheduler.step(score)
    return rates


def scripted(scores, cb, opt_func=SGD):
    """A two-group learner whose `score` runs through `scores`, and the list that gets each epoch's rates."""
    scores, rates = iter(scores), []
    note = Callback(after_train=lambda cb: rates.append([float(h["lr"]) for h in cb.opt.hypers]))
    learn = synth_learner(n_trn=1, n_val=1, lr=0.1, cbs=[cb, note])
    learn.opt_func, learn.splitter = opt_func, lambda m: [[m.a], [m.b]]
    learn.metrics = [ValueMetric(lambda: next(scores) if learn.train_iter else 0, "score")]
    return learn, rates


def plateau(**kwargs):
    return PlateauCallback(**{"patience": 1, "factor": 0.5, "monitor": "score", "mode": "min"} | kwargs)


every_optimiser = pytest.mark.parametrize("opt_func", [SGD, Adam, ranger, torch_sgd, torch_adam])
SCORES = [5, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3]


@every_optimiser
@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_follows_torch(opt_func, mode):
    rng = random.Random(0)
    for patience in (0, 1, 3):
        scores = [rng.choice([-1, 1, 1.00005, 0.99995, 2, 0.5, rng.random(), float("nan")]) for _ in range(20)]
        learn, rates = scripted(scores, plateau(patience=patience, factor=0.1, mode=mode), opt_func)
        learn.fit(20, slice(1e-6, 1e-2))
        assert_close(rates, torch_rates([1e-6, 1e-2], scores, mode, patience=patience, factor=0.1), rtol=1e-9, atol=0)


@every_optimiser
@pytest.mark.parametrize("how", ["start_epoch", "again"])
@pytest.mark.parametrize("reload", [False, True])
def test_plateau_survives_a_resumed_fit(opt_func, how, reload):
    learn, rates = scripted(SCORES, plateau(), opt_func)
    learn.fit(5)
    learn.get_preds()
    later = []
    if reload:
        learn.save("half")
        learn, later = scripted(SCORES[5:], plateau(), opt_func)
        learn.load("half")
    learn.fit(12, start_epoch=5) if how == "start_epoch" else learn.fit(7)
    assert rates + later == torch_rates([0.1, 0.1], SCORES, patience=1, factor=0.5)


def test_resuming_uses_the_saved_rate_and_a_new_rate_starts_afresh():
    learn, _ = scripted(SCORES, plateau())
    learn.fit(5, 0.04)
    learn.save("half")
    learn, rates = scripted(SCORES, plateau())
    learn.load("half").fit(6, start_epoch=5)
    learn.fit(1, 0.3)
    assert rates == [[0.02, 0.02], [0.3, 0.3]]


def test_plateau_says_when_it_is_overridden():
    learn, _ = scripted(SCORES * 9, plateau())
    with pytest.warns(UserWarning, match="overridden by ParamScheduler"):
        learn.fit_one_cycle(2)
    with pytest.warns(UserWarning, match="overridden by ReduceLROnPlateau"):
        learn.fit(2, cbs=ReduceLROnPlateau())
    with pytest.warns(UserWarning, match="another callback has changed the learning rate"):
        learn.fit(2, cbs=Callback(before_batch=lambda cb: cb.opt.set_hyper("lr", 0.123)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*overridden.*")
        learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)


def test_an_unknown_monitor_is_refused():
    learn, _ = scripted(SCORES, plateau(monitor="acuracy"))
    with pytest.raises(ValueError, match="Allowed: train_loss, valid_loss, score"):
        learn.fit(1)


def test_long_fits_default_to_the_papers_plateau():
    learn, rates = scripted([0] * 90, RecipeSchedule())
    learn.fit(90)
    assert rates == torch_rates([0.1, 0.1], [row[1] for row in learn.recorder.values], patience=15)
    assert rates[-1][0] < 0.1


@pytest.mark.filterwarnings("error:.*overridden")
def test_the_default_schedule_gives_way(dls):
    learn = head_learner(dls, tiny_net(), "trained")
    learn.fit(10, cbs=PlateauCallback())
    assert set(learn.recorder.lrs) == {0.1}
    learn.fit_flat_cos(10, pct_start=0.99)
    assert set(learn.recorder.lrs) == {0.1}
