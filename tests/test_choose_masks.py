"""`choose(images, masks=…)`: one model of masks, which every route uses and scores alike."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import seeded_net
from PIL import Image
from sklearn.metrics import f1_score

from outheads import Study, choose, evaluate, mask_dls, mask_report, open_model, predict, segment, to_onnx
from outheads.cli import main
from outheads.data.demo import write_shapes
from outheads.formats.volumes import network_input, read_scan
from outheads.training import pixels

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(pixels, "SHORT_STEPS", 12)
    monkeypatch.setattr(pixels, "LONG_STEPS", 15)
    monkeypatch.setattr(pixels, "CROP", 32)


def chosen(source="data", **options):
    return choose(source, masks=source, arch=seeded_net, progress=False, **options)


def dice_of(learn, folder):
    """The mean over patients and classes, by scikit-learn."""
    files = pd.Series(sorted(Path(folder, "images").iterdir()))
    scores = []
    for _, own in files.groupby(files.map(lambda file: file.name.partition("_")[0])):
        true = np.stack([np.array(Image.open(Path(folder, "masks", file.name))) // 127 for file in own])
        predicted = np.stack([segment(learn, file).mask for file in own])
        scores.append(f1_score(true.ravel(), predicted.ravel(), labels=[1, 2], average="macro"))
    return np.mean(scores)


@pytest.mark.report
def test_every_route_gives_the_same_masks_and_score():
    write_shapes("data", patients=6, slices=3)
    write_shapes("new", patients=4, slices=2, seed=1)
    study = chosen(test="new", out="study")
    assert study.score.value > 0.6 and study.score.low < study.score.value < study.score.high
    assert "U-Net" in study.methods and "patient0" not in Path("study/report.html").read_text(encoding="utf-8")
    assert Study.open("study").score == study.score == chosen(test="new", out="study").score

    learn = open_model("study/model.safetensors", arch=seeded_net)
    assert dice_of(learn, "new") == pytest.approx(study.score.value, abs=2e-3)
    assert mask_report(study.learner(), split="test")["dice"].mean() == pytest.approx(study.score.value, abs=2e-3)
    assert evaluate(learn, "new", out="external").score("dice") == pytest.approx(study.score, abs=5e-3)
    assert "segments scans" in Path("external/report.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="was trained on 18 of these images"):
        evaluate(learn, "data/images", masks="data/masks")

    row = predict(learn, "new/images", out="predicted").iloc[0]
    mask = segment(learn, row["file"]).mask[0]
    assert np.array_equal(np.array(Image.open(row["mask"])) // 127, mask)
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    for zoom in 1, 3:
        image = np.array(Image.open(row["file"]).resize((32 * zoom, 24 * zoom)))
        probabilities, decision = session.run(None, {"image": image[..., None]})
        assert probabilities.shape == (3, *image.shape)
        assert (decision == segment(learn, image).mask[0]).mean() > 0.995


def test_a_test_patients_masks_change_nothing_that_is_fitted():
    write_shapes("data", patients=4, slices=3)
    write_shapes("new", patients=2, slices=2, seed=1)
    before = chosen(test="new").learner().model.state_dict()
    for file in Path("new/masks").iterdir():
        Image.open(file).rotate(180).save(file)
    after = chosen(test="new").learner().model.state_dict()
    assert all(torch.equal(value, after[name]) for name, value in before.items())


@pytest.mark.report
def test_volumes_are_cross_validated_and_exported():
    rng = np.random.default_rng(0)
    for kind in "images", "labels":
        Path("data", kind).mkdir(parents=True)
    for i in range(6):
        mask = np.zeros((20, 16, 3 + i % 2), np.uint8)
        mask[i + 2 : i + 9, 4:10] = 1
        for kind, voxels in ("images", 300 * mask.astype(float) + rng.normal(500, 40, mask.shape)), ("labels", mask):
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(f"data/{kind}/case{i}.nii.gz")
    study = chosen(folds=3, metric="jaccard", classes={0: "background", 1: "tumour"}, out="study")
    assert len(study.predictions) == 6 and study.score.value > 0.6
    assert set(study.volumes["class"]) == {"tumour"}

    learn, file = study.learner(), Path("data/images/case0.nii.gz")
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    image = network_input(read_scan([file]), None, clip=False)[1].permute(1, 2, 0).numpy()
    assert (session.run(None, {"image": image})[1] == segment(learn, file).mask[1]).mean() > 0.995


def test_a_refiner_that_does_harm_gets_no_weight(monkeypatch):
    masks = (torch.rand(4, 16, 16) > 0.5).byte()
    perfect = 0.1 * torch.stack([1 - masks, masks], dim=1).float()
    slices, refiner = pixels.Slices(torch.zeros(4, 1, 16, 16).__getitem__, perfect, masks), pixels.Refiner(1, 2)
    refiner.unet.out.bias.data[1] = 5
    monkeypatch.setattr(pixels, "_trained", lambda *_: refiner)
    assert pixels.fit_refiner(slices, torch.arange(4).chunk(2), torch.device("cpu")).weight == 0


def test_the_shell_chooses_predicts_and_evaluates(capsys):
    write_shapes("data", patients=4, slices=2)
    write_shapes("new", patients=2, slices=2, seed=1)
    call = "choose data/images --masks data/masks --test new/images --test-masks new/masks --arch small --out study"
    assert main(call.split()) == 0
    assert main(["predict", "study", "new/images", "--out", "predicted"]) == 0
    assert len(list(Path("predicted").iterdir())) == 4
    assert main(["evaluate", "study", "new/images", "--masks", "new/masks"]) == 0
    assert "external patients its Dice is" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fine_tune": True}, "leave out fine_tune"),
        ({"heads": ["peak"]}, "leave out heads"),
        ({"per_patient": True}, "per_patient"),
        ({"slices": 8}, "leave out slices"),
        ({"sensitivity": 0.9}, "Leave sensitivity"),
        ({"covariates": ["age"]}, "must be columns of a table"),
    ],
)
def test_options_for_labels_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        chosen(write_shapes("data", patients=6, slices=2), **options)


def test_a_mask_of_another_shape_is_named():
    write_shapes("data", patients=6, slices=2)
    Image.new("L", (10, 10)).save("data/masks/patient03_001.png")
    with pytest.raises(ValueError, match=r"patient03_001.png: it is 32×24 and its mask is 10×10"):
        chosen()


@pytest.mark.parametrize("seed", range(6))
def test_a_patient_with_half_the_slices_is_trained_on_and_for_enough_steps(seed):
    write_shapes("data", patients=5, slices=3)
    shutil.copytree(write_shapes("large", patients=1, slices=15, seed=1), "data", dirs_exist_ok=True)
    dls = mask_dls("data", seed=seed, progress=False)
    assert len(dls.valid_ds) <= 9
    assert 14 <= len(dls.train) == sum(1 for _ in dls.train) <= 17
    assert len(dls.train.new(shuffle=False, drop_last=False).get_idxs()) == len(dls.train_ds)
