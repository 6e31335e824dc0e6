"""The warm start, parameter groups and set_head."""

from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import CategoryBlock, MultiCategoryBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import Normalize
from fastai.learner import Learner
from fastai.metrics import accuracy, accuracy_multi
from fastai.optimizer import OptimWrapper
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.vision.core import imagenet_stats
from fastai.vision.learner import vision_learner
from helpers import block_dls, changed, snapshot, tiny_net
from torch import nn
from torchvision.models import resnet18

from outheads import HEADS, get_head, head_learner, image_dls, set_head
from outheads.data.demo import digits
from outheads.training.saved import input_stats

IMAGES, LABELS = digits()


@pytest.fixture(scope="module")
def trained_body():
    """A network trained on other digits, under shuffled class numbers, so its channels line up with nothing."""
    torch.manual_seed(0)
    dls = image_dls((IMAGES[600:], (3 * LABELS[600:] + 1) % 10), recipe="digits")
    learn = head_learner(dls, tiny_net(64), "trained")
    learn.fit(8)
    return learn.model


def tuner(dls, body, spec, **kwargs):
    learn = head_learner(
        dls,
        deepcopy(body),
        spec,
        metrics=accuracy,
        recipe="finetune",
        pretrained=False,
        **{"warm_start": True} | kwargs,
    )
    learn.freeze()
    return learn


@pytest.mark.parametrize("name", [name for name in HEADS if "ordinal" not in name])  # digits are not grades
def test_a_warm_head_is_good_before_and_after_a_short_fine_tune(dls, trained_body, name):
    learn = tuner(dls, trained_body, name)
    assert learn.validate()[1] > 0.7
    body = snapshot(learn.model.block)
    learn.fine_tune(2)
    assert learn.recorder.values[-1][-1] > 0.7
    assert sorted(changed(learn.model.block, body)) == ["0.weight", "1.bias", "1.weight"], "statistics must be kept"


@pytest.mark.parametrize("name", ["random", "ensemble"])
def test_the_papers_form_has_no_adapter_and_starts_near_chance(dls, trained_body, name):
    learn = tuner(dls, trained_body, name, warm_start=False)
    assert learn.model.fc is get_head(learn.model) and learn.validate()[1] < 0.35


def test_the_heads_of_a_warm_ensemble_differ(dls, trained_body):
    logits = tuner(dls, trained_body, "ensemble").model.train()(dls.one_batch()[0].as_subclass(torch.Tensor))
    assert logits.std(1).mean() > 0.1


def test_the_warm_start_sees_training_data_only(dls, trained_body):
    fitted = snapshot(tuner(dls, trained_body, "trained").model)
    dls.valid_ds.labels, dls.valid_ds.rows = dls.valid_ds.labels.flip(0), list(255 - dls.valid_ds.images.numpy())
    assert not changed(tuner(dls, trained_body, "trained").model, fitted)


@pytest.mark.parametrize("name", ["1to1", "sparse", "ensemble"])
def test_a_warm_start_on_multi_label_data(trained_body, name):
    tags = [[tag for tag, on in [("zero", y == 0), ("one", y == 1), ("even", y % 2 == 0)] if on] for y in LABELS[:200]]
    dls = block_dls(
        IMAGES[:200, ..., None].repeat(3, 3),
        tags,
        MultiCategoryBlock,
        batch_tfms=Normalize.from_stats([0.3] * 3, [0.38] * 3),
    )
    learn = head_learner(dls, deepcopy(trained_body), name, metrics=accuracy_multi)
    assert learn.validate()[1] > 0.87  # saying no to every label scores 0.77


@pytest.mark.parametrize("warm_start", [True, False])
@pytest.mark.parametrize("name", ["trained", "random", "ensemble"])
def test_the_frozen_phase_and_discriminative_rates(dls, trained_body, name, warm_start):
    learn = head_learner(dls, deepcopy(trained_body), name, warm_start=warm_start, train_bn=False)
    before = snapshot(learn.model)
    learn.fit(1, slice(1e-3))
    kernels = [key for key in changed(learn.model, before) if before[key].ndim > 1]
    new = "fc.weight" if name == "trained" else "fc.adapter.0.weight" if warm_start else "block.0.weight"
    assert kernels == [new]
    assert [h["lr"] for h in learn.opt.hypers][-2:] == [1e-4, 1e-3] and all(learn.opt.param_lists)
    learn.unfreeze()
    learn.fit(1, 1e-3)
    assert "stem.0.weight" in changed(learn.model, before)


def test_a_model_that_transforms_its_logits_starts_cold(dls, trained_body):
    model = nn.Sequential(deepcopy(trained_body), nn.LogSoftmax(1))
    before = snapshot(model)
    with pytest.raises(ValueError, match="warm_start=False"):
        head_learner(dls, model, "random", warm_start=True)
    assert not changed(model, before)
    with pytest.warns(UserWarning, match="starts cold"):
        head_learner(dls, model, "random")


def table_learner():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=400), "side": rng.choice(["left", "right"], 400)})
    table["y"] = np.where((table.x > 0) ^ (table.side == "left"), "yes", "no")
    dls = TabularDataLoaders.from_df(
        table,
        y_names="y",
        y_block=CategoryBlock(),
        cat_names=["side"],
        cont_names=["x"],
        valid_idx=range(80),
        bs=32,
        procs=[Categorify],
    )
    return tabular_learner(dls, layers=[32, 32], metrics=accuracy)


@pytest.mark.parametrize("name", ["trained", "sparse", "1to1", "ensemble"])
def test_set_head_on_a_tabular_learner(name):
    learn = set_head(table_learner(), name)
    learn.fit_one_cycle(6, 0.03)
    assert learn.recorder.values[-1][-1] > 0.85
    assert learn.predict(pd.Series({"x": 2.0, "side": "right"}))[1] == 1


@pytest.mark.parametrize("name", ["scaled", "ensemble"])
def test_set_head_on_a_frozen_vision_learner(dls, name):
    learn = vision_learner(dls, resnet18, pretrained=False)
    learn.freeze()
    before = snapshot(set_head(learn, name).model)
    learn.fit(1)
    kernels = [key for key in changed(learn.model, before) if before[key].ndim > 1]
    assert kernels == ["1.4.weight"] + ["1.8.weight"] * (name == "scaled")


def test_set_head_on_a_bare_learner_that_has_trained(dls, trained_body):
    learn = Learner(dls, deepcopy(trained_body), metrics=accuracy)
    learn.fit(1)
    for name in ("ensemble", "random", "trained"):
        assert set_head(learn, name).validate()[1] > 0.7
    before = snapshot(learn.model)
    learn.freeze()
    learn.fit(1)
    assert [key for key in changed(learn.model, before) if before[key].ndim > 1] == ["fc.weight"]
    assert len({type(cb) for cb in learn.cbs}) == len(learn.cbs)


def test_set_head_needs_an_optimiser_that_it_can_rebuild(dls):
    model = tiny_net()
    with pytest.raises(ValueError, match="already built"):
        set_head(Learner(dls, model, opt_func=OptimWrapper(opt=torch.optim.SGD(model.parameters()))), "trained")
    set_head(Learner(dls, model, opt_func=partial(OptimWrapper, opt=torch.optim.SGD)), "ensemble").fit(1)


def test_a_function_that_returns_a_trained_network_counts_as_pretrained(dls, trained_body):
    def build(pretrained=False):
        return deepcopy(trained_body) if pretrained else tiny_net(64)

    for arch in (lambda: build(True), partial(build, pretrained=True), build):
        learn = head_learner(dls, arch, "ensemble", recipe="finetune")
        assert learn.opt.frozen_idx and not changed(learn.model.block, snapshot(trained_body.block))


def test_a_scaled_body_is_warm_too(dls, trained_body):
    learn = tuner(dls, nn.Sequential(trained_body), "scaled_network:block=0")
    assert learn.validate()[1] > 0.7
    learn.fine_tune(1)
    assert learn.recorder.values[-1][-1] > 0.7


@pytest.mark.filterwarnings("ignore:fit at this recipe")
def test_statistics_move_at_the_rate_for_training_from_scratch(dls, trained_body):
    learn = head_learner(dls, deepcopy(trained_body), "random", recipe="sgd")
    before = snapshot(learn.model.block)
    learn.fit(1)
    assert "1.running_mean" in changed(learn.model.block, before)


def test_the_warm_start_samples_a_sorted_torch_loader_at_random():
    y = torch.arange(8000) // 2000
    dl = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.eye(4)[y], y), batch_size=500)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    learn = Learner(DataLoaders(dl, dl), model, loss_func=nn.CrossEntropyLoss(), metrics=accuracy)
    assert set_head(learn, "1to1", warm_start=True).validate()[1] == 1


def pretrained_vision_learner(dls, trained_body, **kwargs):
    return vision_learner(dls, lambda pretrained: deepcopy(trained_body), metrics=accuracy, **kwargs)


def linear_layers(learn):
    return [m.in_features for m in learn.model.modules() if isinstance(m, nn.Linear)]


@pytest.mark.parametrize("name", ["trained", "ensemble", "random", "dense"])
def test_a_pretrained_vision_learner_starts_as_well_as_head_learner(dls, trained_body, name):
    learn = set_head(pretrained_vision_learner(dls, trained_body), name)
    assert 512 not in linear_layers(learn) and get_head(learn.model).replaced_layer[0] < 512
    assert learn.validate()[1] > tuner(dls, trained_body, name).validate()[1] - 0.05
    body = snapshot(learn.model[0])
    learn.fit(1)
    assert all(body[key].ndim == 1 and "running" not in key for key in changed(learn.model[0], body))


def test_hidden_layers_stay_if_they_were_trained_or_asked_for(dls, trained_body):
    fitted = pretrained_vision_learner(dls, trained_body)
    fitted.fit(1)
    for learn, options in [
        (fitted, {}),
        (pretrained_vision_learner(dls, trained_body, lin_ftrs=[100]), {}),
        (pretrained_vision_learner(dls, trained_body), {"warm_start": False}),
        (pretrained_vision_learner(dls, trained_body), {"layer": "1.8"}),
    ]:
        hidden = learn.model[1][4]
        assert set_head(learn, "trained", **options).model[1][4] is hidden


def test_a_refused_head_leaves_the_hidden_layer(dls, trained_body):
    learn = pretrained_vision_learner(dls, trained_body)
    before = list(learn.model.modules())
    with pytest.raises(ValueError, match="Pass n_out"):
        set_head(learn, "trained", n_out=3)
    assert list(learn.model.modules()) == before


def test_a_pretrained_vision_learner_gets_its_own_statistics(dls):
    learn = set_head(vision_learner(dls, lambda pretrained: resnet18()), "trained", warm_start=False)
    assert np.allclose(input_stats(learn), imagenet_stats)
    assert not np.allclose(input_stats(head_learner(dls, tiny_net())), imagenet_stats), "dls itself is unchanged"


def test_a_head_for_grades_refuses_the_alphabets_order():
    names = np.array(["high", "low", "middle"])[LABELS[:60] % 3]
    for dls in (image_dls((IMAGES[:60], names), progress=False), block_dls(IMAGES[:60], names, CategoryBlock)):
        with pytest.raises(ValueError, match="alphabet"):
            head_learner(dls, "compact", "ordinal")
        head_learner(dls, "compact", "adjusted")
