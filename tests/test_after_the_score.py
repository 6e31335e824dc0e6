"""External validation, unfamiliar images, maps, doubtful labels, altered copies, and the reviewer's report."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders
from fastai.learner import Learner, load_learner
from helpers import tiny_net
from PIL import Image
from released import STORED
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from test_choose import chosen, net, probabilities
from test_rules import graded
from torch import nn

from outheads import (
    Study,
    activation_maps,
    evaluate,
    model_explorer,
    open_model,
    predict,
    study_explorer,
    swap_head,
    to_onnx,
)
from outheads.cli import main
from outheads.evaluation.scored import Question
from outheads.training.familiar import known_provenance
from outheads.utils.files import read_tensors
from outheads.widgets.parts import still

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained", "ignore:load_learner")


def write(folder, pictures, labels, **columns):
    Path(folder).mkdir(parents=True)
    names = [f"scan{i}.png" for i in range(len(labels))]
    for name, picture in zip(names, pictures, strict=True):
        Image.fromarray(picture).save(Path(folder, name))
    pd.DataFrame({"image": names, "grade": labels} | columns).to_csv(Path(folder, "labels.csv"), index=False)
    return Path(folder, "labels.csv")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A finished study of four grades, and an outside set that lacks the highest and has four noisy images."""
    home = tmp_path_factory.mktemp("home")
    (pictures, grades), n = graded(200, shares=(0.4, 0.3, 0.2, 0.1)), np.arange(200)
    columns = {"patient_id": n // 2, "split": np.where(n < 140, "train", "test"), "age": 40 + n // 4}
    columns |= dict.fromkeys(("site", "scanner", "sex", "view"), n // 2 % 2)
    chosen(
        write(home / "knees", pictures, grades, **columns), arch=str(STORED / "vit"), metric="kappa", out=home / "study"
    )
    pictures, grades = graded(60, seed=1, shares=(0.4, 0.3, 0.3))
    pictures[:4] = np.random.default_rng(0).choice([0, 255], pictures[:4].shape)
    write(home / "elsewhere", pictures, grades, patient_id=[f"Smith{i // 3}" for i in range(60)])
    return home


def test_an_outside_set_that_lacks_a_grade_is_scored_beside_the_internal_score(home, capsys):
    assert main(["evaluate", str(home / "study"), str(home / "elsewhere/labels.csv"), "--out", "outside"]) == 0
    rows, scores = pd.read_csv("outside/predictions.csv"), pd.read_csv("outside/scores.csv", index_col="metric")
    theirs = cohen_kappa_score(rows["label"], rows["predicted"], labels=range(4), weights="quadratic")
    assert scores.loc["kappa", "value"] == pytest.approx(theirs) and rows["group"].nunique() == 20
    assert rows["unfamiliar"][:4].all() and rows["unfamiliar"][4:].mean() < 0.15

    page, internal = Path("outside/report.html").read_text(encoding="utf-8"), Study.open(home / "study").score
    assert f"Its own study found {internal.value:.3f}" in page and f"{rows['unfamiliar'].mean():.0%} of them" in page
    assert not re.search(r"Smith|scan\d", page) and str(home) not in page
    assert main(["evaluate", str(home / "study"), str(home / "elsewhere/labels.csv"), "--out", "outside"]) == 2
    assert "holds a report" in capsys.readouterr().err


def test_the_studys_own_source_gives_the_studys_own_score(home):
    learn = open_model(home / "study/model.safetensors")
    assert evaluate(learn, home / "knees/labels.csv").score("kappa") == pytest.approx(Study.open(home / "study").score)


def test_a_cut_off_and_a_prevalence(home):
    learn, source = open_model(home / "study/model.safetensors"), home / "elsewhere/labels.csv"
    found = evaluate(learn, source, positive="2 or above", prevalence=0.05)
    rows, values = found.predictions, found.table["value"]
    ill, called = rows["label"].astype(int) >= 2, rows["predicted"].astype(int) >= 2
    assert values["auc"] == pytest.approx(roc_auc_score(ill, rows["p(2)"] + rows["p(3)"]))
    hits, alarms = 0.05 * called[ill].mean(), 0.95 * called[~ill].mean()
    assert (values["sensitivity"], values["ppv"]) == pytest.approx((called[ill].mean(), hits / (hits + alarms)))
    assert f"{(ill & ~called).sum()}/{ill.sum()} false negatives" in str(found) and "Decision curve" in found.figures()
    with pytest.raises(ValueError, match="or above"):
        evaluate(learn, source, prevalence=0.05)


@pytest.mark.slow
def test_a_sensitivity_at_a_cut_off_goes_with_the_model():
    (pictures, grades), test = graded(160, shares=(0.4, 0.3, 0.2, 0.1)), graded(40, seed=1)
    study = chosen((pictures, grades), test=test, metric="kappa", sensitivity=0.95, positive=">=2")
    learn = study.learner()
    held_out = evaluate(learn)
    assert held_out.score("sensitivity").value >= 0.95 and "'2 or above'" in study.verdict
    p, decided = probabilities(learn, test[0]), study.predictions["predicted"].astype(int)
    assert ((p[:, 2:].sum(1) >= held_out.threshold) == (decided >= 2)).all()
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    assert [int(session.run(None, {"image": each[..., None]})[1]) for each in test[0]] == decided.tolist()


def test_probabilities_for_another_prevalence_follow_bayes_and_leave_the_decisions(home):
    learn, shares = open_model(home / "study/model.safetensors"), {"0": 0.7, "1": 0.1, "2": 0.1, "3": 0.1}
    plain, shifted = (predict(learn, home / "elsewhere", prevalence=each) for each in (None, shares))
    trained = pd.read_csv(home / "knees/labels.csv").query("split == 'train'")["grade"].value_counts(normalize=True)
    by_hand = plain.filter(like="p(").to_numpy() * np.array([*shares.values()]) / trained.sort_index().to_numpy()
    assert shifted.filter(like="p(").to_numpy() == pytest.approx(by_hand / by_hand.sum(1, keepdims=True), abs=1e-4)
    assert shifted["predicted"].equals(plain["predicted"])


@pytest.mark.slow
def test_the_flag_and_the_card_survive_export_and_lapse_with_the_weights(home):
    learn = Study.open(home / "study").learner()
    table = predict(learn, home / "elsewhere")
    learn.export("model.pkl")
    pd.testing.assert_frame_equal(predict(load_learner("model.pkl"), home / "elsewhere"), table)

    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx", unfamiliar=True))
    flags = [bool(session.run(None, {"image": np.array(Image.open(file))[..., None]})[2]) for file in table["file"]]
    assert flags == table["unfamiliar"].tolist() and 4 <= sum(flags) < 12
    assert "Where it fails" in {each.key: each.value for each in onnx.load("model.onnx").metadata_props}["model_card"]

    exported = load_learner("model.pkl")
    for each in learn, exported:
        each.model.fc.bias.data += 1
    assert predict(exported, home / "elsewhere")["unfamiliar"].isna().all()
    assert learn.provenance.about and not known_provenance(learn).about


def test_a_model_file_holds_nothing_of_a_single_image(home):
    tensors, _ = read_tensors(home / "study/model.safetensors")
    assert tensors["familiar.axes"].shape[-1] <= 18 and not any(140 in each.shape for each in tensors.values())
    assert not list((home / "study/models").iterdir()), "the model is stored once"


def test_a_trained_network_knows_its_images_too():
    pictures, grades = graded(120)
    source = write("data", pictures, grades)
    Image.fromarray(np.full((8, 8), 255, np.uint8)).save("white.png")
    assert main(["train", str(source), "--epochs", "2", "--size", "16", "--no-progress"]) == 0
    flags = predict(open_model("model.safetensors"), ["white.png", "data"])["unfamiliar"]
    assert flags[0] and flags[1:].mean() < 0.05


def test_foreign_learners_and_training_images_are_refused(dls):
    with pytest.raises(ValueError, match="get_preds"):
        predict(Learner(DataLoaders(dls.train, dls.valid), tiny_net()), graded(4)[0])
    source = write("data", *graded(40))
    with pytest.raises(ValueError, match="was trained on 40 of these"):
        evaluate(chosen(source, folds=2, heads=["trained"]).learner(), source)


def test_the_report_answers_a_reviewer(home):
    study, page = Study.open(home / "study"), (home / "study/report.html").read_text(encoding="utf-8")
    for words in "labels.csv", "Participants", "By age", "By view", "Calibration of each class", "Model card":
        assert words in page
    assert "140 training, 60 test" in page and "means over seeds" not in page and "revision" in study.methods
    assert page.index("Where it fails") < page.index("Performance") and not (home / "study/neurons.csv").exists()

    rows = study.predictions
    off = (rows["label"].astype(int) - rows["predicted"].astype(int)).abs().nlargest(9)
    worst = study.evaluate().private_tables()["Worst errors"]
    assert (worst["true"].astype(int) - worst["predicted"].astype(int)).abs().tolist() == off[off > 0].tolist()

    curve = study.learning_curve()
    assert curve["images"].tolist() == pytest.approx([35, 70, 140], abs=6)
    assert tuple(curve.iloc[-1, 1:]) == pytest.approx(study.score) and "would more labels help?" in page
    assert len(study.suspects) == 140 and study.suspects["probability"].is_monotonic_increasing


def test_a_committees_map_finds_the_spot():
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    pictures, corners = rng.integers(0, 120, (160, 24, 24), dtype=np.uint8), rng.integers(1, 19, (160, 2))
    for picture, (row, column) in zip(pictures[1::2], corners[1::2], strict=True):
        picture[row : row + 4, column : column + 4] = 255
    network = nn.Sequential(
        nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
    )
    learn = chosen((pictures[:120], labels[:120]), test=(pictures[120:], labels[120:]), arch=network).learner()
    for picture, corner in zip(pictures[121::2], corners[121::2], strict=True):
        found = activation_maps(learn, picture, 1)
        assert np.abs(np.array(divmod(int(found.maps.argmax()), 24)) - corner - 1.5).max() <= 4 and 0 < found.share < 1


@pytest.mark.parametrize("task", ["grades", "regression"])
@pytest.mark.parametrize("head", ["trained", "committee"])
def test_every_chosen_model_has_a_map(head, task):
    pictures, grades = graded(60)
    study = chosen((pictures, grades), task=task, folds=2, arch=net(), heads=[head])
    found = activation_maps(study.learner(head), pictures[0])
    assert found.maps.std() > 0 and 0 <= found.share <= 1


@pytest.mark.parametrize("head", ["trained", "ordinal"])
def test_a_transformer_and_a_middle_grade_have_maps(head):
    for arch in timm.create_model("test_vit", img_size=32), tiny_net():
        model = swap_head(arch, head, 5, example=torch.rand(2, 3, 32, 32))
        assert activation_maps(model, torch.rand(3, 32, 32), 2).maps.std() > 0


def test_cropped_copies_stay_together_and_may_leave_a_given_training_set():
    scales = [F.interpolate(torch.randn(48, 1, side, side), 64, mode="bicubic") for side in (3, 10, 28)]
    brightness = 90 + 70 * (torch.arange(48) % 2)[:, None, None]
    pictures = list((brightness + 20 * sum(scales)[:, 0]).clamp(0, 255).byte().numpy())
    pictures += [each[5:, :-5] for each in pictures[:8]]
    network = nn.Sequential(nn.Conv2d(3, 64, 60, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))
    network[0].weight.data = F.interpolate(torch.randn(64, 3, 5, 5), 60, mode="bilinear") / 100  # it sees coarse shapes
    options = {"arch": network, "heads": ["trained"], "size": 64}

    source = write("data", pictures, np.arange(56) % 2)
    study = chosen(source, out="study", **options)
    folds = study.predictions.set_index(study.predictions["id"].map(lambda name: int(Path(name).stem[4:])))["fold"]
    assert len(study.results.manifest.lookalikes) >= 7
    assert all(folds[a] == folds[b] for a, b in study.results.manifest.lookalikes)
    assert study.score.value > 0.9, "the heads are fitted to the splits that were drawn again"
    pd.testing.assert_frame_equal(chosen(source, out="study", **options).predictions, study.predictions)

    source = write("split", pictures, np.arange(56) % 2, split=["train"] * 40 + ["test"] * 16)
    with pytest.warns(UserWarning, match="[78] test image.* have a look-alike"):
        assert len(chosen(source, **options).suspects) == 40
    with pytest.warns(UserWarning, match="[78] training image.* were left out"):
        study = chosen(source, copies="drop_lookalikes", **options)
    assert re.search("[78] were left out as copies", study.description) and len(study.suspects) in (32, 33)


def test_the_explorer_finds_the_images_of_a_study_that_was_moved(monkeypatch):
    chosen(write("data", *graded(60, shares=(0.5, 0.5))), heads=["plain"], out="study")
    Path("data").rename("elsewhere")
    lost, found = study_explorer("study"), study_explorer("study", images="elsewhere")
    for explorer in lost, found:
        explorer.children[3].children[0].children[1].cells[0, 0].click()
    assert "images=" in still(lost.children[-1]) and "no image" not in still(found.children[-1])


def test_a_model_file_refuses_copies_of_its_training_files_and_passes_its_test_files(home):
    shutil.copytree(home / "knees", "copy")
    for learn in open_model(home / "study/model.safetensors"), Study.open(home / "study").learner():
        assert len(evaluate(learn, "copy/labels.csv").predictions) == 60
        with pytest.raises(ValueError, match="trained on 140 of these images"):
            evaluate(learn, "copy/labels.csv", split="all")


def test_the_decision_curve_at_a_prevalence_is_that_of_such_a_population():
    rng, thresholds = np.random.default_rng(0), np.linspace(0.03, 0.93, 10)
    true, scores = np.arange(100) < 50, rng.random(100)
    rows = np.r_[np.arange(50), np.tile(np.arange(50, 100), 4)]
    shifted = (scores / 4 / (scores / 4 + 1 - scores))[rows]
    expected = Question("ill", "well", shifted, true[rows], true[rows]).net_benefit(thresholds)
    np.testing.assert_allclose(Question("ill", "well", scores, true, true).net_benefit(thresholds, 0.2), expected)


def test_the_model_explorer_shows_every_image_that_it_is_given(home):
    explorer = model_explorer(open_model(home / "study/model.safetensors"), home / "knees")
    page = explorer.children[0].children[-1]
    assert "1 to 12 of 200" in still(explorer) and page.max == 17
    page.value = 17
    assert still(explorer).count("Predicted") == 8
