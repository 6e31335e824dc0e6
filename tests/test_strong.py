"""The networks and the recipe for training from scratch."""

import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import BnFreeze, ShortEpochCallback
from fastai.data.core import DataLoaders
from fastai.learner import load_learner
from helpers import IMAGES, LABELS, tiny_net
from torch import nn
from torch.testing import assert_close

from outheads import fold, head_learner, image_dls, mask_dls, open_model, swap_head
from outheads.data.demo import write_shapes
from outheads.models.backbone import as_backbone
from outheads.recipes import RECIPES, get_recipe
from outheads.study.api import train_model
from outheads.study.runs import Job
from outheads.study.trainer import Fit, Trainee, train
from outheads.training.predictor import set_logits

EVERYTHING = "strong:jitter=0.3,trivial=True,mixup=0.4,smoothing=0.1,average=0.7,flip_test=True,bs=16"
SOURCE = {"train": (IMAGES[:60], LABELS[:60]), "test": (IMAGES[60:70], LABELS[60:70])}


@pytest.mark.parametrize(("pooled", "smoothing"), [(0, 0.2), (0.3, 0)])
def test_a_cosine_fit_is_torchs_loop_step_for_step(pooled, smoothing):
    recipe = f"sgd:schedule=cosine,smoothing={smoothing},average=0.5,bs=8,reflect=True"
    dls, twin = (image_dls(SOURCE, recipe=recipe, progress=False).cpu() for _ in range(2))
    learn = head_learner(dls, tiny_net(), f"dense:pooled={pooled}" if pooled else "dense")
    model = deepcopy(learn.model)
    learn.fit(8)

    steps = 8 * len(twin.train)
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    rising, falling = 0.03 * steps, 0.97 * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda i: i / rising if i < rising else math.cos(math.pi / 2 * (i - rising) / falling) ** 2
    )
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for epoch in range(8):
        for x, y in twin.train:
            votes = model(x.as_subclass(torch.Tensor))
            targets = y.as_subclass(torch.Tensor)[:, None].expand(votes.shape[:2])
            opt.zero_grad()
            dense = F.cross_entropy(votes.mT, targets, label_smoothing=smoothing)
            plain = F.cross_entropy(votes.mean(1), targets[:, 0])
            ((1 - pooled) * dense + pooled * plain).backward()
            opt.step()
            schedule.step()
        if epoch >= 4:
            average.update_parameters(model)
    for name, value in learn.model.state_dict().items():
        if value.is_floating_point():
            assert_close(value, average.module.state_dict()[name], atol=1e-4, rtol=1e-4)


def test_a_fit_with_every_extra_resumes_exactly():
    recipe = get_recipe(EVERYTHING)
    sets = [dl.dataset for dl in image_dls(SOURCE, progress=False).loaders]
    fit = Fit.of(Job("dense", 0.1, 1e-3, 4, final=True), Trainee(as_backbone(tiny_net), "dense"), sets, recipe)
    checkpoints = []
    whole = train(fit, save=checkpoints.append, every=0)
    assert len(checkpoints) == 3
    for checkpoint in checkpoints:
        assert torch.equal(train(fit, checkpoint).tensors["test"], whole.tensors["test"])


def test_flip_testing_and_the_stem_survive_every_way_out():
    settings = {"arch": "compact", "recipe": EVERYTHING, "size": 50, "epochs": 1, "progress": False}
    train_model(SOURCE, "model.safetensors", head="dense", **settings)
    learn = open_model("model.safetensors")
    learn.export(Path("model.pkl").absolute())
    dl = learn.dls.test_dl(list(IMAGES[:3]))
    x = dl.one_batch()[0].as_subclass(torch.Tensor).cpu()
    model = learn.model.cpu().eval()
    assert model[:-3](x).shape[2:] == (6, 6)
    expected = (model(x) + model(x.flip(3))).detach() / 2
    assert not torch.allclose(expected, model(x), atol=1e-4)
    torch.save(fold(model), "folded.pt")
    assert b"outheads" not in Path("folded.pt").read_bytes()
    assert_close(torch.load("folded.pt", weights_only=False)(x), expected)
    assert_close(torch.cat(list(set_logits(learn, dl.dataset))), expected)
    for each in (learn, load_learner("model.pkl")):
        assert_close(each.predict(IMAGES[0])[2].as_subclass(torch.Tensor), expected[0].softmax(0))


@pytest.mark.parametrize(("arch", "size"), [("compact", 16), ("compact", 50), ("wrn16_8", 50)])
def test_nothing_trains_the_cosine_filters(arch, size):
    dls = image_dls((IMAGES[:20], LABELS[:20] % 2), size=size, recipe="strong:bs=4", progress=False)
    learn = head_learner(dls, arch)
    before = deepcopy(learn.model.stem)
    learn.unfreeze()
    learn.fit(1, cbs=[BnFreeze(), ShortEpochCallback(0.5)])
    assert torch.equal(learn.model.stem[0].weight.cpu(), before[0].weight.cpu())
    assert not torch.equal(learn.model.stem[2].weight.cpu(), before[2].weight.cpu())


@pytest.mark.parametrize("size", [16, 50])
def test_every_band_reaches_compact_and_its_file(size):
    images = np.random.default_rng(0).integers(10000, size=(24, size, size, 5), dtype=np.uint16)
    train_model((images, [0, 1] * 12), "model.safetensors", arch="compact", recipe="strong", epochs=3, progress=False)
    filters = open_model("model.safetensors").model.stem[0].weight
    assert filters.shape[1] == 5
    assert not torch.allclose(filters[:, 0], filters[:, 3])


def test_flip_false_turns_flip_testing_off():
    learn = head_learner(image_dls(SOURCE, recipe="strong", flip=False, progress=False), tiny_net())
    x, _ = learn.dls.valid.one_batch()
    assert_close(learn.get_preds()[0].tolist(), learn.model.eval()(x).softmax(1).tolist())


@pytest.mark.parametrize("arch", ["compact", "wrn16_8"])
@pytest.mark.parametrize("head", ["dense", "random_block", "scaled_block", "three_blocks"])
def test_the_networks_take_heads_and_variants_and_fold(arch, head):
    x = torch.randn(2, 3, 8, 8)
    model = swap_head(arch, head, 3, example=x).eval()
    folded = fold(model)
    assert not [m for m in folded.modules() if "outheads" in type(m).__module__]
    assert_close(folded(x), model(x), atol=1e-4, rtol=1e-4)


def test_extras_that_do_not_suit_the_task_are_refused():
    with pytest.raises(ValueError, match="not for masks"):
        mask_dls(write_shapes("shapes"), recipe="strong", progress=False)
    numbers = image_dls((IMAGES[:40], np.linspace(0, 1, 40)), recipe="sgd:smoothing=0.1", progress=False)
    with pytest.raises(ValueError, match="smoothing=0"):
        head_learner(numbers, tiny_net()).fit(1)


@pytest.mark.parametrize("n, decay", [(100, 0.012), (500, 0.012), (1500, 0.004)])
def test_the_decay_follows_the_training_set_unless_it_is_given(n, decay):
    splits = {"train": (IMAGES[:n], LABELS[:n]), "valid": (IMAGES[-50:], LABELS[-50:])}
    dls = image_dls(splits, recipe="strong", progress=False)
    assert head_learner(dls, tiny_net()).wd == decay
    assert head_learner(dls, tiny_net(), wd=0.012).wd == 0.012
    for recipe in ("strong:wd=0.012", replace(RECIPES["strong"], wd=0.012)):
        assert head_learner(dls, tiny_net(), recipe=recipe).wd == 0.012


def test_the_decay_counts_the_examples_of_a_torch_loader():
    dl = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(3000, 4), torch.arange(3000) % 2), 50)
    model = nn.Sequential(nn.Linear(4, 2))
    learn = head_learner(DataLoaders(dl, dl), model, recipe="strong", loss_func=nn.CrossEntropyLoss())
    assert learn.wd == 0.002
