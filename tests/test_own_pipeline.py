"""The user's loss, class weights, sampling and augmentations in a study; averaged weights; autocast."""

import random
import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.data.block import CategoryBlock
from fastai.losses import FocalLossFlat
from fastai.torch_core import TensorImage, TensorMask
from fastai.vision.augment import FlipItem, RandomErasing, RandomResizedCropGPU, Rotate, aug_transforms
from fasttransform import Transform
from helpers import (
    IMAGES,
    LABELS,
    assert_same_numbers,
    block_dls,
    killed_at_every_checkpoint,
    quick,
    run_python,
    tiny_net,
)
from sklearn.utils.class_weight import compute_class_weight
from timm.utils import ModelEma, ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torchvision.transforms import v2

from outheads import Recipe, Study, compare, evaluate, head_learner, image_dls, swap_head
from outheads.cli import main
from outheads.models.backbone import as_backbone
from outheads.study.judging import Judging
from outheads.study.trainer import Trainee
from outheads.tasks.weights import plain_weights
from outheads.training.pipeline import OwnAugmentation, Pipeline, described

NAMES = np.select([LABELS[:160] == 9, LABELS[:160] < 3], ["nine", "low"], "other")
SKEWED = IMAGES[:160], NAMES
small = partial(quick, source=SKEWED, per_class=None, seeds=1, epochs=2)


@pytest.fixture(scope="module")
def sets():
    return [dl.dataset for dl in image_dls(SKEWED, progress=False).loaders]


def learner(sets, head="trained", seed=0, **given):
    return Trainee(as_backbone(tiny_net), head, pipeline=Pipeline(**given)).learner(sets, Recipe(), seed)


def batches(learn):
    seen = []
    learn.fit(2, cbs=Callback(after_pred=lambda cb: seen.append((cb.x, cb.y)) if cb.training else None))
    return [torch.cat(parts).as_subclass(torch.Tensor) for parts in zip(*seen, strict=True)]


@pytest.mark.parametrize("weights", ["balanced", {"nine": 4}, [1, 4, 1], np.array([2, 8, 2]), "nine=4", "1,4,1"])
def test_every_way_to_write_class_weights(sets, weights):
    y, p = sets[0].labels.numpy(), np.random.default_rng(0).dirichlet(np.ones(3), 200)
    factors = compute_class_weight("balanced", classes=np.arange(3), y=y) if str(weights) == "balanced" else [1, 4, 1]
    rule = Judging(class_weights=plain_weights(weights)).weighted_rule(sets[0])
    assert rule(torch.tensor(p)).tolist() == (p * factors).argmax(1).tolist()


@pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")
@pytest.mark.parametrize("frozen", [False, True])
def test_class_weights_change_the_decisions_and_not_the_probabilities(frozen):
    options = {"arch": tiny_net, "frozen": frozen, "heads": ["trained"], "trials": 0, "seeds": 1, "n_jobs": 1}
    options |= {"progress": False} | ({} if frozen else {"epochs": 2})
    plain, weighted = (compare(SKEWED, class_weights=each, **options) for each in (None, {"nine": 50}))
    p = plain.predictions.filter(like="p(")
    pd.testing.assert_frame_equal(weighted.predictions.filter(like="p("), p)
    expected = np.array(["low", "nine", "other"])[(p * [1, 50, 1]).to_numpy().argmax(1)].tolist()
    assert weighted.predictions["predicted"].tolist() == expected != plain.predictions["predicted"].tolist()
    assert evaluate(weighted.learner(), split="test").predictions["predicted"].tolist() == expected


def test_each_head_of_an_ensemble_gets_the_users_loss(sets):
    learn = learner(sets, "ensemble", loss=nn.CrossEntropyLoss(label_smoothing=0.2))
    gaps = []

    def compare_with_a_loop(cb):
        if cb.training:
            y = cb.y.as_subclass(torch.Tensor)
            heads = cb.model(cb.x).as_subclass(torch.Tensor).unbind(1)
            each = torch.stack([F.cross_entropy(p, y, label_smoothing=0.2, reduction="none") for p in heads])
            gaps.append(abs(cb.loss.item() - each.mean().item()))

    learn.fit(1, cbs=Callback(after_loss=compare_with_a_loop))
    assert max(gaps) < 1e-5


def test_heads_see_the_same_augmented_batches(sets):
    steps = [*aug_transforms(), v2.ColorJitter(0.3), RandomErasing(), lambda x: x * random.random() * np.random.rand()]
    before = random.getstate()
    plain, dropout = (batches(learner(sets, head, augment=steps)) for head in ("trained", "dropout"))
    assert_close(plain, dropout, rtol=0, atol=0)
    assert before != random.getstate()
    assert not torch.equal(plain[0], batches(learner(sets, seed=1, augment=steps))[0])


@pytest.mark.parametrize("step", [v2.RandomRotation(90), Rotate(90, p=1), RandomResizedCropGPU(8, min_scale=0.2)])
def test_each_image_is_drawn_on_its_own_and_its_mask_moves_with_it(step):
    image = torch.zeros(16, 3, 8, 8)
    image[..., :5, :3] = 1
    batch = TensorImage(image), TensorMask(image[:, 0].long())
    x, y = (part.as_subclass(torch.Tensor) for part in OwnAugmentation([step], np.random.default_rng(0), 0)(batch, 0))
    assert len(x.unique(dim=0)) > 5 and y.dtype == torch.int64
    assert ((x[:, 0] > 0.5) == y).float().mean() > 0.95


def test_augment_replaces_the_recipes_and_spares_validation(sets):
    inverted, none = learner(sets, augment=v2.RandomInvert(1)).dls, learner(sets, augment=[]).dls
    assert_close(list(inverted.valid), list(none.valid))
    pixels = [dls.train.decode(dls.one_batch())[0].as_subclass(torch.Tensor).float() for dls in (inverted, none)]
    assert_close(pixels[0], 255 - pixels[1], atol=2, rtol=0)
    originals = sets[0].images.flatten(1).float()
    assert torch.cdist(pixels[1].flatten(1), originals, p=torch.inf).min(1).values.max() <= 1


WHOLE = {"loss": FocalLossFlat(), "class_weights": {"low": 2}, "cbs": MixUp()}


def test_a_killed_study_with_a_pipeline_equals_an_unbroken_one():
    given = WHOLE | {"augment": [*aug_transforms(), v2.RandomInvert()]}
    study = small(**given)
    assert set(study.runs["status"]) == {"ok"}
    assert_same_numbers(study, killed_at_every_checkpoint(small, **given))
    for phrase in ("FocalLossFlat", "RandomInvert", "{'low': 2.0}", "MixUp"):
        assert phrase in study.methods
    assert "Augmentation: shifts" not in study.methods


@pytest.mark.slow
def test_worker_processes_give_the_same_numbers():
    given = WHOLE | {"augment": [*aug_transforms(), lambda x: x.flip(-1)], "arch": "small"}
    assert_same_numbers(small(**given), small(n_jobs=2, **given))


def test_another_pipeline_is_another_study():
    call = partial(small, out="study", heads=["trained"], epochs=1)
    study = call(loss=FocalLossFlat(), class_weights="balanced")
    assert_same_numbers(study, call(loss=FocalLossFlat()))
    with pytest.raises(ValueError, match="begun with loss, which it does not store"):
        call()
    for other in ({"loss": FocalLossFlat(gamma=3)}, {"class_weights": [1, 2, 3]}, {"augment": []}):
        with pytest.raises(ValueError, match=f"another study: {next(iter(other))} was"):
            call(**{"loss": FocalLossFlat()} | other)


class Margin(nn.Module):
    def __init__(self, margin, itself=None):
        super().__init__()
        self.margin, self.itself = margin, [self]


def test_descriptions_tell_settings_apart_and_ignore_use():
    things = [
        *(aug_transforms(**change)[0] for change in ({}, {"max_warp": 0.1}, {"do_flip": False}, {"max_zoom": 2})),
        *(aug_transforms(max_lighting=amount)[1] for amount in (0.1, 0.3)),
        *(nn.CrossEntropyLoss(torch.arange(100.0) + shift) for shift in (1, 2)),
        *(partial(F.cross_entropy, label_smoothing=amount) for amount in (0.1, 0.2)),
        *(v2.RandAugment(magnitude=amount) for amount in (3, 4)),
        *(v2.RandomRotation(5, mode) for mode in (v2.InterpolationMode.NEAREST, v2.InterpolationMode.BILINEAR)),
        *(Margin(1), Margin(2), lambda x: x + 1, F.cross_entropy, Transform(F.relu), Transform(F.sigmoid)),
    ]
    texts = [described(thing) for thing in things]
    assert len(set(texts)) == len(texts) and not any("0x" in text for text in texts)
    for used, text in zip(things[:6], texts, strict=False):
        used(TensorImage(torch.rand(4, 3, 8, 8)), split_idx=0)
        assert described(used) == text


@pytest.mark.slow
def test_a_description_is_the_same_in_another_process():
    code = (
        "from fastai.vision.augment import aug_transforms\nfrom outheads.training.pipeline import described\n"
        "from functools import partial\nprint(described([*aug_transforms(), lambda x: x, partial(max, of={'a', 'b'})]))"
    )
    assert run_python(code) == run_python(code)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"loss": nn.CrossEntropyLoss}, "an instance"),
        ({"loss": nn.MSELoss()}, "loss failed on logits of shape"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"class_weights": {"nein": 2}}, "nine"),
        ({"class_weights": [1, 2]}, "one for each of"),
        ({"class_weights": [1, -2, 1]}, "class_weights"),
        ({"class_weights": "auto"}, "'balanced'"),
        ({"augment": aug_transforms}, "aug_transforms in augment failed"),
        ({"augment": v2.RandomResizedCrop(16)}, "pass size="),
        ({"augment": [v2.Normalize([0.5], [0.5])]}, "Leave Normalize out"),
        ({"class_weights": "balanced", "source": (IMAGES[:60], np.linspace(0, 1, 60))}, "one class for each image"),
    ],
)
def test_a_wrong_pipeline_is_refused_before_any_run(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(**given)


def test_a_loss_for_numbers_gets_them_in_their_units():
    study = small(source=(IMAGES[:160], 1000.5 + 10.0 * LABELS[:160] + np.linspace(0, 1, 160)), loss=nn.L1Loss())
    assert set(study.runs["status"]) == {"ok"} and study.curves["train_loss"].between(5, 50).all()


def test_loaders_as_a_source_say_what_they_leave_behind():
    dls = block_dls(*SKEWED, CategoryBlock, batch_tfms=aug_transforms())
    dls.train_ds.loss_func = FocalLossFlat()
    call = partial(small, source=dls, heads=["trained"], epochs=1)
    with pytest.warns(UserWarning, match=r"(?s)Flip, Brightness.*augment=dls.*FocalLossFlat.*loss=dls.loss_func"):
        call()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same_numbers(call(augment=dls, loss=dls.loss_func), call(augment=aug_transforms(), loss=FocalLossFlat()))
    with pytest.warns(UserWarning, match=r"item transforms \(FlipItem\)"):
        call(source=block_dls(*SKEWED, CategoryBlock, item_tfms=FlipItem()))
    with pytest.warns(UserWarning, match="flip="):
        call(source=image_dls(SKEWED, flip=False, progress=False))


def test_the_flags():
    np.savez("data.npz", x=SKEWED[0], y=SKEWED[1])
    flags = "--class-weights nine=3 --heads trained --epochs 1 --seeds 1 --trials 0 --n-jobs 1 --out study"
    main(["compare", "data.npz", *flags.split()])
    assert "weighted by {'nine': 3.0}" in Study.open("study").methods


def by_hand(step, start=deepcopy):
    def average(model):
        state = start(model.state_dict())
        for _ in range(30):
            state = {name: step(state[name], value) for name, value in model.state_dict().items()}
        return state

    return average


def by_library(kind, update="update", **options):
    def average(model):
        ema = kind(model, **options)
        for _ in range(5):
            getattr(ema, update)(model)
        return (ema.ema if kind is ModelEma else ema.module).state_dict()

    return average


AVERAGES = {
    "new tensors": by_hand(lambda old, new: 0.999 * old + 0.001 * new),
    "copied": by_hand(lambda old, new: old.copy_(0.99 * old + 0.01 * new)),
    "in place": by_hand(lambda old, new: old.mul_(0.9).add_(new, alpha=0.1)),
    "lerp": by_hand(lambda old, new: old.lerp_(new, 0.01)),
    "16 bits": by_hand(lambda old, new: 0.9 * old.bfloat16() + 0.1 * new.bfloat16()),
    "from zero": by_hand(lambda old, new: 0.5 * old + 0.5 * new, lambda state: dict.fromkeys(state, 0)),
    "soup": lambda model: {name: (value + value + value) / 3 for name, value in model.state_dict().items()},
    "torch": by_library(AveragedModel, "update_parameters", use_buffers=True),
    **{kind.__name__: by_library(kind, decay=0.99) for kind in (ModelEma, ModelEmaV2, ModelEmaV3)},
}


def with_head(spec):
    return swap_head(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), spec).eval()


@pytest.mark.parametrize("name", AVERAGES)
def test_an_averaged_state_keeps_its_heads_options(name):
    model, fresh, x = with_head("scaled:alpha=0.3"), with_head("scaled:alpha=0.3"), torch.randn(5, 4)
    state = AVERAGES[name](model)
    fresh.load_state_dict(state)
    assert_close(fresh(x), model(x), atol=0.05, rtol=0)
    with pytest.raises(RuntimeError, match="'alpha': 0.3"):
        with_head("scaled:alpha=0.1").load_state_dict(state)


def test_options_in_bytes_still_load_and_a_mixture_of_heads_does_not():
    model = with_head("scaled:alpha=0.3")
    in_bytes = torch.tensor(list(b'{"kind": "ScaledHead", "alpha": 0.3}'), dtype=torch.uint8)
    old = model.state_dict() | {"1._extra_state": in_bytes}
    assert not model.load_state_dict(old).missing_keys
    assert torch.equal(list(as_backbone(model).own_weights())[-1], in_bytes), "a stored study's hash of this module"
    with pytest.raises(RuntimeError, match="'alpha': 0.3"):
        with_head("scaled:alpha=0.1").load_state_dict(old)
    other = with_head("scaled:alpha=0.1").state_dict()
    with pytest.raises(RuntimeError, match="damaged"):
        model.load_state_dict({name: (value + other[name]) / 2 for name, value in model.state_dict().items()})


def test_ten_crop_testing_under_autocast():
    learn = head_learner(image_dls(SKEWED, size=7, recipe="cub200", progress=False), tiny_net(), "ensemble")
    exact, _ = learn.get_preds()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(learn.get_preds()[0].float(), exact, atol=0.02, rtol=0)
        assert_close(learn.tta(n=1, beta=1)[0].float(), exact, atol=0.02, rtol=0)
