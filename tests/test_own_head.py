"""A head of one's own, and a learner of one's own."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.transforms import get_image_files, parent_label
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat
from fastai.vision.data import ImageBlock
from fastai.vision.learner import vision_learner
from helpers import IMAGES, LABELS, block_dls, in_colour, quick, tiny_net
from PIL import Image
from test_choose import TEST, TRAIN, probabilities
from torch import nn

from outheads import Head, Study, choose, evaluate, get_head, head_learner, image_dls, predict, set_head


class Tempered(Head):
    grid = {"tau": (0.5, 4.0)}

    def __init__(self, n_in, n_out, *, tau=1.0):
        super().__init__(n_in, n_out)
        self.tau, self.linear = tau, nn.Linear(n_in, n_out)

    def logits(self, x):
        return self.tau * self.linear(x)


class Three(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.linear = nn.Linear(n_in, 3 * n_out)

    def forward(self, x):
        members = self.linear(x).unflatten(1, (3, -1))
        return members if self.training else members.mean(1)


def two_layers(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 32), nn.ReLU(), nn.Linear(32, n_out))


def test_a_grid_is_tuned_and_the_tuned_model_reopens():
    heads = {"mine": Tempered, "fixed": partial(Tempered, tau=2.0), "deep": two_layers}
    study = quick(heads=heads, trials=3, epochs=1, seeds=1, out="study")
    tried = study.trials.groupby("head")["spec"].agg(set)
    assert tried["mine"] == {"mine", "mine:tau=0.5", "mine:tau=4.0"} and tried["fixed"] == {"fixed"}
    for name, factory in heads.items():
        opened = Study.open("study").learner({name: factory}, arch=tiny_net)
        assert probabilities(opened, IMAGES[:5]) == pytest.approx(probabilities(study.learner(name), IMAGES[:5]))
    spec = study.table.query("head == 'mine'")["spec"].iloc[-1]
    assert get_head(study.learner("mine").model).tau == float(spec.partition("=")[2] or 1)
    with pytest.raises(ValueError, match="own code"):
        Study.open("study").learner("mine", arch=tiny_net)


@pytest.mark.slow
def test_own_heads_go_to_workers():
    heads = {"lambda": lambda n_in, n_out: nn.Linear(n_in, n_out), "partial": partial(Tempered, tau=2.0)}
    assert set(quick(heads=heads, n_jobs=2, epochs=1, seeds=1).runs["status"]) == {"ok"}


def test_a_head_with_several_members_gets_a_loss_for_each(dls):
    learn = head_learner(dls, tiny_net(), Three)
    learn.fit(1)
    learn.ensemble_loss.before_fit()
    learn.ensemble_loss.before_train()
    members, y = torch.randn(4, 3, 10), torch.arange(4)
    expected = np.mean([nn.functional.cross_entropy(each, y).item() for each in members.unbind(1)])
    assert learn.loss_func(members, y).item() == pytest.approx(expected)


def test_a_warm_start_leaves_two_layers_as_calibrated_as_one():
    network = tiny_net(64)
    nn.init.normal_(network.stem[1].bias)
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(90) < 0.3, rng.integers(3, size=90), TRAIN[1])
    dls = image_dls({"train": (TRAIN[0], noisy), "valid": TEST}, progress=False)
    plain, deep = (
        head_learner(dls, lambda: network, head, warm_start=True).validate()[0] for head in ("plain", two_layers)
    )
    assert deep < 1.2 * plain


def test_warm_weights_load_into_a_cold_vision_learner():
    dls = block_dls(in_colour(IMAGES[:80]).repeat(4, 1).repeat(4, 2), LABELS[:80] % 2, CategoryBlock)
    warm = set_head(vision_learner(dls, "test_resnet", pretrained=False), "ensemble", warm_start=True)
    warm.save("mine")
    cold = set_head(vision_learner(dls, "test_resnet", pretrained=False), "ensemble").load("mine")
    assert torch.equal(cold.get_preds()[0], warm.get_preds()[0])


def test_a_matrix_is_sent_to_the_estimators():
    with pytest.raises(ValueError, match="CommitteeClassifier"):
        choose((np.zeros((20, 64), np.float32), np.arange(20) % 2))


def write_folders(root, images, labels):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(root, str(label), f"{i}.png"))


@pytest.mark.parametrize("task", ["classes", "multilabel", "regression"])
def test_predict_and_evaluate_take_anyones_learner(task):
    write_folders("train", *TRAIN)
    write_folders("new", *TEST)
    block, get_y = {
        "classes": (CategoryBlock, parent_label),
        "multilabel": (MultiCategoryBlock, lambda path: [parent_label(path)]),
        "regression": (RegressionBlock, lambda path: float(parent_label(path))),
    }[task]
    dls = DataBlock((ImageBlock, block), get_items=get_image_files, get_y=get_y).dataloaders(
        "train", bs=16, num_workers=0
    )
    loss = BCEWithLogitsLossFlat(thresh=0.3) if task == "multilabel" else None
    learn = Learner(dls, tiny_net(n_out=dls.c), loss)
    learn.fit(2)

    rows = predict(learn, "new")
    dl = dls.test_dl(list(map(Path, rows["file"])), with_labels=True)
    expected = learn.get_preds(dl=dl)[0].numpy()
    assert rows.filter(regex=r"^p\(|^value").to_numpy() == pytest.approx(expected, abs=1e-5)
    by_source, by_loader = evaluate(learn, "new").table["value"], evaluate(learn, dl=dl).table["value"]
    assert by_source.tolist() == pytest.approx(by_loader.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="trained on"):
        evaluate(learn, "train")
    in_memory = predict(learn, [Image.open(file) for file in rows["file"][:3]])
    assert in_memory.drop(columns="file").equals(predict(learn, list(rows["file"][:3])).drop(columns="file"))


def test_predict_takes_pictures_in_every_form(dls):
    learn = head_learner(dls, tiny_net())
    expected = probabilities(learn, IMAGES[:2])
    colour = in_colour(IMAGES[:2])
    for images, n in (IMAGES[:2], 2), (IMAGES[0], 1), (colour, 2), (colour[0], 1), (Image.fromarray(IMAGES[0]), 1):
        assert predict(learn, images).filter(like="p(").to_numpy() == pytest.approx(expected[:n], abs=1e-5)
