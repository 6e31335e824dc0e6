"""The ensemble's loss and gradients equal a plain loop over heads, in PyTorch and in fastai."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai import losses
from fastai.callback.core import Callback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.training import GradientAccumulation
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.torch_core import TensorCategory, TensorImage
from helpers import tiny_net
from torch import nn
from torch.testing import assert_close

from outheads import EnsembleLoss, EnsembleLossCallback, head_learner, swap_head

WEIGHT = torch.linspace(0.2, 2, 10)
LOSSES = {
    "flat": losses.CrossEntropyLossFlat,
    "weighted": partial(losses.CrossEntropyLossFlat, weight=WEIGHT),
    "smoothing": losses.LabelSmoothingCrossEntropy,
    "smoothing_flat": losses.LabelSmoothingCrossEntropyFlat,
    "focal": partial(losses.FocalLossFlat, weight=WEIGHT),
}


class Loop:
    """The oracle: the loss of each head in turn."""

    y_int = True

    def __init__(self, loss):
        self.loss = loss

    reduction = property(lambda self: self.loss.reduction, lambda self, v: setattr(self.loss, "reduction", v))

    def __call__(self, pred, target):
        if pred.ndim == 2:
            return self.loss(pred, target)
        return sum(self.loss(pred[:, h].float(), target) for h in range(pred.shape[1])) / pred.shape[1]


def assert_same(loss, pred, target):
    pred.requires_grad_()
    ours, theirs = (torch.Tensor.as_subclass(f(pred, target), torch.Tensor) for f in (EnsembleLoss(loss), Loop(loss)))
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(value.square().sum(), pred) for value in (ours, theirs)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_classification_losses_for_any_batch_size(name, reduction):
    rng = random.Random(0)
    for b, h in [(10, 10), (4, 4), (10, 3), (1, 1), *((rng.randint(1, 9), rng.randint(1, 9)) for _ in range(6))]:
        assert_same(LOSSES[name](reduction=reduction), torch.randn(b, h, 10), torch.randint(10, (b,)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_multi_label_regression_and_dense_losses(reduction):
    for kind in (losses.BCEWithLogitsLossFlat, losses.MSELossFlat, nn.BCEWithLogitsLoss, nn.CrossEntropyLoss):
        assert_same(kind(reduction=reduction), torch.randn(4, 4, 4), torch.rand(4, 4))
    for loss in (
        losses.CrossEntropyLossFlat(axis=1, reduction=reduction),
        nn.CrossEntropyLoss(ignore_index=2, reduction=reduction),
    ):
        assert_same(loss, torch.randn(2, 5, 3, 4, 6), torch.randint(3, (2, 4, 6)))


def test_losses_that_pool_over_the_batch_or_cannot_be_vectorised():
    class Pooled(nn.CrossEntropyLoss):
        def forward(self, pred, target):
            return super().forward(pred, target).sqrt()

    def uses_item(pred, target):
        return F.cross_entropy(pred, target) * (1 + (pred.sum().item() > 0))

    for loss in (Pooled(), uses_item, partial(F.cross_entropy, reduction="sum")):
        assert_same(loss, torch.randn(6, 5, 3), torch.randint(3, (6,)))
    assert_same(losses.DiceLoss(), torch.randn(2, 5, 3, 4, 4), torch.randint(3, (2, 4, 4)))


def test_takes_fastais_tensor_subclasses():
    pred, target = torch.randn(6, 5, 3), torch.randint(3, (6,))
    loss = EnsembleLoss(nn.CrossEntropyLoss())
    assert torch.equal(loss(TensorImage(pred), TensorCategory(target)), loss(pred, target))


class Autocast(Callback):
    """What fastai's MixedPrecision does, on the CPU."""

    order = 10

    def before_batch(self):
        self.context = torch.autocast("cpu", dtype=torch.bfloat16)
        self.context.__enter__()

    def after_loss(self):
        self.context.__exit__(None, None, None)


class Gradients(Callback):
    order = 100

    def before_fit(self):
        self.steps = []

    def before_step(self):
        self.steps.append([p.grad.clone() for p in self.model.parameters()])


EXTRAS = {
    "alone": list,
    "mixup": lambda: [MixUp()],
    "cutmix": lambda: [CutMix()],
    "accumulation": lambda: [GradientAccumulation(64)],
    "autocast": lambda: [Autocast()],
    "all": lambda: [MixUp(), GradientAccumulation(64), Autocast()],
}


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("name", LOSSES)
def test_gradients_in_a_fit(dls, name, extra, monkeypatch):
    model, steps, calls = swap_head(tiny_net(), "ensemble"), [], []
    real = EnsembleLoss._stacked
    monkeypatch.setattr(EnsembleLoss, "_stacked", lambda *args: calls.append(1) or real(*args))
    for loss, cbs in [(LOSSES[name](), [EnsembleLossCallback()]), (Loop(LOSSES[name]()), [])]:
        torch.manual_seed(1)
        learn = Learner(deepcopy(dls), deepcopy(model), loss_func=loss, cbs=[*EXTRAS[extra](), *cbs, Gradients()])
        learn.fit(1, lr=0)
        assert learn.loss_func is loss
        steps.append(learn.gradients.steps)
    assert steps[0] and calls, "the loss was not vectorised"
    assert_close(*steps, atol=2e-3 if extra in ("autocast", "all") else 1e-6, rtol=1e-4)


def test_training_metrics_see_the_mean(dls):
    learn = head_learner(dls, tiny_net(), "ensemble", metrics=accuracy)
    learn.recorder.train_metrics = True
    outputs, targets = [], []
    learn.model.register_forward_hook(lambda model, args, out: outputs.append(out.detach()) if model.training else None)
    learn.fit(1, cbs=Callback(after_batch=lambda each: targets.append(each.y) if each.training else None))
    votes, y = torch.cat(outputs).as_subclass(torch.Tensor), torch.cat(targets).as_subclass(torch.Tensor)
    of_mean, of_each = (votes.mean(1).argmax(1) == y).float().mean(), (votes.argmax(2) == y[:, None]).float().mean(0)
    assert learn.recorder.values[0][1] == pytest.approx(float(of_mean))
    assert of_mean not in (of_each[0], of_each.mean()), "or the test could not tell the mean from one head"


def test_learner_works_after_an_interrupted_fit(dls):
    def interrupt(_):
        raise KeyboardInterrupt

    learn = head_learner(dls, tiny_net(), "ensemble")
    loss = learn.loss_func
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(after_pred=interrupt))
    assert learn.get_preds(with_loss=True)[2].shape == (len(dls.valid_ds),)
    learn.fit(1)
    assert learn.loss_func is loss and loss.reduction == "mean"
