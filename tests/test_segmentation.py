"""Heads on networks that label pixels, and studies of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from fastai.interpret import SegmentationInterpretation
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat, DiceLoss
from fastai.metrics import DiceMulti
from fastai.vision.data import SegmentationDataLoaders
from fastai.vision.learner import unet_learner
from helpers import assert_same_numbers, changed, killed_at_every_checkpoint, snapshot
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torchvision.models import resnet18, segmentation

from outheads import (
    HEADS,
    EnsembleLoss,
    MaskLoss,
    Study,
    compare,
    fold,
    get_head,
    head_learner,
    mask_dls,
    mask_report,
    segment,
    set_head,
    swap_head,
)
from outheads.cli import main
from outheads.data.demo import write_shapes

TINY = "unet:width=12,depth=1"


@pytest.fixture
def dls():
    return mask_dls(write_shapes("data"), bs=8)


@pytest.mark.parametrize("head", HEADS)
def test_every_head_learns_to_segment(dls, head):
    arch = "unet:width=32,depth=1" if head == "sparse" else TINY  # of 12 features, it would keep only two a class
    learn = head_learner(dls, arch, head, lr=0.02)
    fixed = snapshot(get_head(learn.model))
    learn.fit(10)
    assert mask_report(learn)["dice"].mean() > 0.5
    assert bool(changed(get_head(learn.model), fixed)) == bool(list(get_head(learn.model).parameters()))


@pytest.mark.parametrize("seed", range(6))
def test_the_unet_takes_any_size_and_folds(seed):
    rng = np.random.default_rng(seed)
    x, k = torch.randn(2, 3, *rng.integers(1, 40, size=2)), int(rng.integers(2, 6))
    model = swap_head("unet:width=4,depth=3", "ensemble", k)
    assert model(x).shape == (2, 10, k, *x.shape[2:])
    folded = fold(model)
    torch.testing.assert_close(folded(x), model.eval()(x))
    assert not any("outheads" in type(m).__module__ for m in folded.modules())


def plain_dice(pred, y):
    p, terms = pred.softmax(1), []
    for k in range(1, pred.shape[1]):
        ours, theirs = p[:, k][y != 255], (y == k)[y != 255]
        terms.append((2 * (ours * theirs).sum() + 1) / (ours.sum() + theirs.sum() + 1))
    return 1 - sum(terms) / len(terms)


def plain_entropy(pred, y):
    return F.cross_entropy(pred, y, ignore_index=255)


LOSSES = {
    "cross-entropy": (MaskLoss(dice=0), plain_entropy),
    "dice": (MaskLoss(cross_entropy=0), plain_dice),
    "sum": (MaskLoss(), lambda pred, y: plain_entropy(pred, y) + plain_dice(pred, y)),
    "fastai's cross-entropy": (CrossEntropyLossFlat(axis=1, ignore_index=255), plain_entropy),
    "fastai's dice": (DiceLoss(), DiceLoss()),
}


@pytest.mark.parametrize("side", [5, 20])
@pytest.mark.parametrize("ignored", [0, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_the_ensemble_loss_equals_a_loop(name, ignored, side):
    loss, oracle = LOSSES[name]
    pred, y = torch.randn(3, 3, 3, side, side, requires_grad=True), torch.randint(3, (3, side, side))
    y[:, :ignored] = 255
    values = EnsembleLoss(loss)(pred, y), sum(oracle(pred[:, h], y) for h in range(3)) / 3
    assert values[0].item() == pytest.approx(values[1].item(), abs=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(value, pred)[0].as_subclass(torch.Tensor) for value in values))


MODELS = {
    "fcn": lambda: segmentation.fcn_resnet50(weights_backbone=None, aux_loss=True),
    "deeplab": lambda: segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None),
    "lraspp": lambda: segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
    **{
        name: lambda name=name: smp.create_model(name, "resnet18", encoder_weights=None)
        for name in ("unet", "fpn", "deeplabv3plus", "pspnet", "segformer")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_other_libraries_models(name):
    model, x, y = MODELS[name](), torch.randn(2, 3, 64, 64), torch.randint(3, (2, 64, 64))
    for head, loss in [("random", MaskLoss()), ("ensemble", EnsembleLoss(MaskLoss()))]:
        swap_head(model, head, 3).train().zero_grad()
        loss(out := model(x), y).backward()
        assert out.shape == ((2, 10, 3, 64, 64) if head == "ensemble" else (2, 3, 64, 64))
        assert next(model.parameters()).grad.any()
    with torch.no_grad():
        mean, folded = model.eval()(x), fold(model)(x)
        for m in model.modules():
            m.training = isinstance(m, HEADS["ensemble"])
        torch.testing.assert_close(model(x).mean(1), mean, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(folded["out"] if isinstance(folded, dict) else folded, mean, atol=1e-4, rtol=1e-4)


def test_a_pretrained_encoder_starts_frozen_and_its_decoder_does_not():
    dls = mask_dls(write_shapes("data", patients=3), size=32)
    learn = head_learner(dls, MODELS["unet"](), "random", pretrained=True)
    assert all(p.requires_grad for p in learn.model.decoder.parameters())
    assert not learn.model.encoder.conv1.weight.requires_grad


@pytest.mark.filterwarnings("error:The head")
@pytest.mark.parametrize("head", ["random", "ensemble"])
def test_set_head_on_a_unet_learner(head):
    files = sorted(write_shapes("data", patients=2, slices=5).glob("images/*"))

    def mask(file):
        return np.array(Image.open(f"data/masks/{file.name}")) // 127

    dls = SegmentationDataLoaders.from_label_func(".", files, mask, codes=list("abc"), bs=4, num_workers=0)
    learn = set_head(unet_learner(dls, resnet18, pretrained=False, metrics=DiceMulti()), head)
    before = snapshot(learn.model)
    learn.fine_tune(1)
    assert get_head(learn.model).n_out == 3
    assert learn.predict(files[0])[0].shape == (24, 32)
    assert ("layers.12.0.weight" in before) == (head == "random")
    assert "layers.12.0.weight" not in changed(learn.model, before)


def test_fastai_works_on_masks(dls):
    learn = head_learner(dls, TINY, "ensemble", metrics=DiceMulti())
    learn.fit_one_cycle(1)
    assert 0 < learn.final_record[-1] < 1
    learn.show_results(max_n=2)
    p, y, losses = learn.get_preds(with_loss=True)
    assert (p.shape, y.shape, losses.shape) == ((12, 3, 24, 32), (12, 24, 32), (12,))
    SegmentationInterpretation.from_learner(learn).plot_top_losses(2)
    learn.export("learner.pkl")
    loaded, file = load_learner("learner.pkl"), dls.valid_ds.ids[0]
    torch.testing.assert_close(loaded.predict(file)[2].as_subclass(torch.Tensor), p[0].as_subclass(torch.Tensor))
    np.testing.assert_array_equal(segment(loaded, file).mask[0], p[0].argmax(0))
    with pytest.raises(ValueError, match="tta would"):
        learn.tta()


def test_wrong_models_and_options_are_refused(dls):
    with pytest.raises(ValueError, match="Use arch='unet'"):
        head_learner(dls, "resnet18", pretrained=False)
    with pytest.raises(ValueError, match="would mix up"):
        swap_head(nn.Sequential(nn.Conv2d(3, 2, 1), nn.Softmax(1)), "ensemble")
    for options, text in [({"metric": "kappa"}, "Allowed: dice"), ({"per_class": 5}, "for classification")]:
        with pytest.raises(ValueError, match=text):
            compare("data", masks="data", **options)


def study_of(source="data", **options):
    settings = {"arch": TINY, "heads": ["ensemble"], "epochs": 3, "lr": 0.02, "seeds": 2, "trials": 0, "size": 16}
    return compare(source, masks=source, **settings | {"n_jobs": 1, "progress": False} | options)


@pytest.mark.report
def test_a_studys_scores_equal_scikit_learns_at_the_masks_own_size():
    write_shapes("data")
    live = study_of(seeds=1, epochs=20, out="study")
    study = Study.open("study")
    learn, rows = study.learner("ensemble"), study.volumes.query("head != 'trained'")
    assert rows["volume"].nunique() == 2
    for patient, scores in rows.groupby("volume"):
        files = sorted(Path("data/images").glob(f"{patient}_*"))
        predicted = np.ravel([segment(learn, file).mask for file in files])
        truth = np.ravel([Image.open(f"data/masks/{file.name}") for file in files]) // 127
        np.testing.assert_allclose(scores["dice"], f1_score(truth, predicted, average=None)[1:])
        np.testing.assert_allclose(scores["jaccard"], jaccard_score(truth, predicted, average=None)[1:])
    assert study.table["dice"][1] == pytest.approx(rows["dice"].mean())
    assert rows["dice"].mean() > 0.3
    np.testing.assert_allclose(mask_report(live.learner("ensemble"), split="test")["dice"], rows["dice"])
    assert len(pd.read_csv("study/volumes.csv")) == 8


def test_a_resumed_study_gives_the_same_numbers():
    write_shapes("data")
    whole = study_of(trials=2, epochs=2, heads=["trained", "random"])
    assert "test Dice, 95% CIs" in whole.verdict
    assert_same_numbers(whole, killed_at_every_checkpoint(study_of, trials=2, epochs=2, heads=["trained", "random"]))


def test_test_masks_change_no_choice():
    write_shapes("data")
    write_shapes("other", patients=3, seed=1)
    before = study_of(trials=2, seeds=1, test="other")
    for file in Path("other/masks").iterdir():
        Image.open(file).rotate(180).save(file)
    after = study_of(trials=2, seeds=1, test="other")
    pd.testing.assert_frame_equal(before.trials, after.trials)
    assert before.runs["valid_dice"].equals(after.runs["valid_dice"])
    assert not before.runs["dice"].equals(after.runs["dice"])


def test_folds_test_every_patient_once():
    volumes = study_of(write_shapes("data"), folds=3, seeds=1, epochs=1, heads=["trained"]).volumes
    assert volumes["volume"].value_counts().tolist() == [2] * 10


def test_from_the_shell(capsys):
    write_shapes("data")
    flags = ["data/images", "--masks", "data/masks", "--head", "ensemble", "--epochs", "6", "--lr", "0.02"]
    assert main(["train", *flags, "--classes", "0=rest,128=disc,255=square"]) == 0
    assert "Validation Dice is" in capsys.readouterr().out
    Path("new/day 1").mkdir(parents=True)
    Image.open("data/images/patient00_000.png").resize((50, 41)).save("new/day 1/a.jpg")
    assert main(["predict", "model.safetensors", "new", "--out", "masks"]) == 0
    mask = np.array(Image.open("masks/day 1/a.png"))
    assert mask.shape == (41, 50)
    assert {0} < set(mask.flat) <= {0, 128, 255}
    assert main(["predict", "model.safetensors", "new", "--out", "masks"]) == 2
    assert main(["predict", "model.safetensors", "new", "--out", "new/masks"]) == 2


@pytest.mark.filterwarnings("ignore:load_learner")
def test_what_the_first_release_stored_still_opens():
    stored, root = Path(__file__).parent / "stored", write_shapes("shapes", patients=5, slices=4)
    study = Study.open(stored / "masks-1")
    rows = study.volumes.query("head != 'trained'")
    files = sorted(root.glob(f"images/{rows['volume'].iloc[0]}_*"))
    truth = np.ravel([Image.open(root / "masks" / file.name) for file in files]) // 127
    for learn in (study.learner("ensemble:n_heads=2"), load_learner(stored / "masks-learner-1.pkl")):
        predicted = np.ravel([segment(learn, file).mask for file in files])
        np.testing.assert_allclose(f1_score(truth, predicted, average=None)[1:], rows["dice"], atol=0.01)
    assert rows["dice"].max() > 0.5
