"""A learner meets a loader that numbers its classes otherwise, or has others."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fv
from PIL import Image
from sklearn import metrics as sk
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from outheads import calibrate, class_report, evaluate, image_dls, mask_dls

NAMES = ["blue", "green", "red"]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0), "white": (255, 255, 255)}


def by_colour(pooled=True):
    "A network that is always right: its logits are the blue, green and red channels."
    layer = nn.Linear(3, 3) if pooled else nn.Conv2d(3, 3, 1)
    layer.weight.data = 9 * torch.eye(3).flip(0).view_as(layer.weight)
    layer.bias.data.fill_(-2)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer) if pooled else layer


def noisy(colour, seed):
    pixels = np.add(np.multiply(colour, 0.9), np.random.default_rng(seed).uniform(0, 25, (16, 16, 3)))
    return Image.fromarray(pixels.astype(np.uint8))


def folders(root, names):
    for k, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for i in range(10):
            noisy(COLOURS[name], 10 * k + i).save(root / name / f"{name}{'x' * i}.png")
    return root


def ours(source, **options):
    return image_dls(source, valid_pct=0.5, progress=False, **options)


def fastais(root):
    return fv.ImageDataLoaders.from_folder(root, valid_pct=0.5, seed=0, bs=4, num_workers=0)


@pytest.mark.parametrize("home", [ours, fastais])
@pytest.mark.parametrize("away", [ours, fastais])
def test_classes_are_matched_by_name(tmp_path, home, away):
    learn = fv.Learner(home(folders(tmp_path / "home", NAMES)), by_colour(), metrics=fv.accuracy)
    dl = away(folders(tmp_path / "away", NAMES[1:])).valid
    evaluation = evaluate(learn, dl=dl)
    assert evaluation.score("accuracy").value == 1 and evaluation.tables()["Each class"]["count"][0] == "0"
    assert class_report(learn, dl)["recall"].dropna().to_dict() == {"green": 1, "red": 1}
    with pytest.warns(UserWarning, match="no validation errors"):
        calibrate(learn, dl)
    strange = away(folders(tmp_path / "strange", ["red", "white"])).valid
    for call in (lambda: evaluate(learn, dl=strange)), (lambda: class_report(learn, strange)):
        with pytest.raises(ValueError, match="'white', which the model never saw"):
            call()


def test_grades_keep_the_models_order(tmp_path):
    root, order = folders(tmp_path, NAMES), ["green", "red", "blue"]
    learn = fv.Learner(ours(root, task="grades", classes=order), by_colour())  # now always wrong
    for dl in ours(root).valid, fastais(root).valid:
        true = [order.index(dl.vocab[int(dl.dataset[i][1])]) for i in range(len(dl.dataset))]
        given = [NAMES.index(order[k]) for k in true]
        expected = sk.cohen_kappa_score(true, given, weights="quadratic")
        assert evaluate(learn, dl=dl).table.loc["kappa", "value"] == pytest.approx(expected)


def test_a_loader_of_torchs(tmp_path):
    learn = fv.Learner(fastais(folders(tmp_path / "home", NAMES)), by_colour())
    images = ImageFolder(folders(tmp_path / "away", NAMES[1:]), ToTensor())
    dl = torch.utils.data.DataLoader(torch.utils.data.Subset(images, range(5, 15)), 4)
    assert class_report(learn, dl)["recall"].dropna().to_dict() == {"green": 1, "red": 1}


@pytest.mark.parametrize("own", [True, False])
def test_a_label_that_the_loader_lacks_is_unknown(tmp_path, own):
    has = np.array([[i & 1, i >> 1 & 1, i >> 2 & 1] for i in range(48)])
    for i, row in enumerate(has):
        noisy(255 * row[::-1], i).save(tmp_path / f"{i}.png")

    def loaders(names):
        tags = ["|".join(name for name in names if row[NAMES.index(name)]) for row in has]
        table = pd.DataFrame({"file": [f"{i}.png" for i in range(48)], "label": tags})
        if own:
            return ours(table, images=tmp_path, task="multilabel")
        return fv.ImageDataLoaders.from_df(table, tmp_path, label_delim="|", valid_pct=0.5, seed=0, bs=8, num_workers=0)

    evaluation = evaluate(fv.Learner(loaders(NAMES), by_colour()), dl=loaders(NAMES[1:]).valid)
    assert evaluation.table.loc[["auc", "macro_f1", "exact_match"], "value"].tolist() == pytest.approx([1, 1, 1])
    assert "say nothing of 'blue'" in repr(evaluation)


@pytest.mark.parametrize("own", [True, False])
def test_masks_are_matched_by_name(tmp_path, own):
    def loaders(root, values, names):
        "Stripes of blue, green and red, which the masks give these `values`."
        for folder in "images", "masks":
            (root / folder).mkdir(parents=True)
        for i in range(8):
            stripes = np.tile(np.roll(np.arange(32) // 8 % 3, i), (32, 1))
            Image.fromarray(255 * np.eye(3, dtype=np.uint8)[2 - stripes]).save(root / f"images/{'x' * i}a.png")
            Image.fromarray(np.uint8(values)[stripes]).save(root / f"masks/{'x' * i}a.png")
        if own:
            return mask_dls(root, classes=dict(enumerate(names)), valid_pct=0.5, progress=False)
        files, mask = sorted((root / "images").iterdir()), lambda file: root / "masks" / file.name
        return fv.SegmentationDataLoaders.from_label_func(root, files, mask, 0.5, codes=names, bs=2, num_workers=0)

    learn = fv.Learner(loaders(tmp_path / "home", [0, 1, 2], NAMES), by_colour(pooled=False))
    swapped = loaders(tmp_path / "swapped", [0, 2, 1], ["blue", "red", "green"]).valid
    assert evaluate(learn, dl=swapped).score("dice").value == 1
    fewer = evaluate(learn, dl=loaders(tmp_path / "fewer", [0, 0, 1], ["blue", "red"]).valid)
    assert fewer.score("dice").value == 1 and "say nothing of 'green'" in repr(fewer)


def test_the_analyses_decide_as_the_learner_does(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 2))
    network[1].weight.data *= 0.01
    network[1].bias.data = torch.tensor([2.0, 0.0])
    learn = fv.Learner(fastais(folders(tmp_path, NAMES[:2])), network)
    assert class_report(learn).loc["green", "recall"] == 0
    evaluate(learn, sensitivity=1, positive="green").apply(learn)
    assert class_report(learn).loc["green", "recall"] == 1
