"""The committee, the rule that follows the metric, and studies whose data change."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from fastai.learner import load_learner
from helpers import IMAGES, tiny_net
from PIL import Image
from released import STORED
from sklearn.metrics import balanced_accuracy_score
from test_choose import TEST, TRAIN, chosen, net, probabilities, write_table
from test_rules import graded
from torch import nn

from outheads import CommitteeHead, Study, calibrate, compare, get_head, head_learner, image_dls, open_model, to_onnx
from outheads.models.layers import find_taps
from outheads.training import embedding

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained", "ignore:load_learner")

TARGETS = {
    "classes": lambda pictures, labels: labels,
    "grades": lambda pictures, labels: labels,
    "multilabel": lambda pictures, labels: np.stack([labels > 0, labels > 1], 1).astype(int),
    "regression": lambda pictures, labels: pictures.mean((1, 2)) + 10.5 * labels,
}


@pytest.mark.parametrize("task", TARGETS)
def test_the_model_file_predicts_what_was_scored(task):
    train, test = ((part[0], TARGETS[task](*part)) for part in (TRAIN, TEST))
    study = chosen(train, test=test, task=task, out="study")
    assert study.best == "committee" and study.members["weight"].sum() == pytest.approx(1)
    assert (
        study.score.high < np.abs(test[1] - np.median(train[1])).mean()
        if task == "regression"
        else study.score.value > 0.9
    )

    learn, rows = open_model("study/model.safetensors", arch=net()), study.predictions
    assert isinstance(get_head(learn.model), CommitteeHead)
    stored = rows[["predicted"]] if task == "regression" else rows.filter(like="p(")
    assert probabilities(learn, TEST[0]) == pytest.approx(stored.to_numpy(), abs=0.02 if task == "regression" else 2e-3)


@pytest.mark.parametrize(
    "name", ["resnet18", "convnext_atto", "efficientnet_b0", "swin_tiny_patch4_window7_224", "test_vit"]
)
def test_the_last_tap_is_the_last_feature_map(name):
    network = timm.create_model(name).eval()
    x = torch.rand(1, *network.pretrained_cfg["input_size"])
    *earlier, last = find_taps(network, x)
    seen = []
    network.get_submodule(last.name).register_forward_hook(lambda module, args, out: seen.append(out))
    theirs = network.forward_intermediates(x, intermediates_only=True)[-1]
    assert len(earlier) >= 3
    torch.testing.assert_close(last.layout.places(seen[0]).flatten(2), theirs.flatten(2))


@pytest.mark.slow
def test_a_transformer_and_a_convolutional_network_join_one_model_that_exports():
    pictures, grades = graded(130)
    second = tiny_net(8)
    second.pretrained_cfg = {"mean": (0.2, 0.3, 0.4), "std": (0.5, 0.6, 0.7)}
    nn.init.normal_(second.stem[1].bias)
    archs = [str(STORED / "vit"), second]
    study = chosen((pictures[:90], grades[:90]), test=(pictures[90:], grades[90:]), arch=archs, metric="kappa")
    assert study.members["backbone"].nunique() == 2

    learn, rows = study.learner(), study.predictions
    learn.export("model.pkl")
    session, exported = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx")), load_learner("model.pkl")
    for picture, (_, row) in zip(pictures[90:100], rows.iterrows(), strict=False):
        p, decision = session.run(None, {"image": picture[..., None]})
        assert p == pytest.approx(row.filter(like="p(").to_numpy(float), abs=0.02)
        assert str(decision) == exported.predict(picture)[0] == row["predicted"]


def test_a_chosen_or_opened_model_refuses_to_train_blind():
    learn = chosen(TRAIN, test=TEST, metric="balanced_accuracy", out="study").learner()
    before = probabilities(learn, TEST[0])
    with pytest.raises(ValueError, match="no validation images.*head_learner"):
        learn.fine_tune(1)
    assert np.array_equal(probabilities(learn, TEST[0]), before)
    assert calibrate(learn, learn.dls[2]).table["log_loss"].max() < 0.5
    with pytest.raises(ValueError, match="no images to train on"):
        open_model("study/model.safetensors", arch=net()).fine_tune(1)

    again = head_learner(image_dls(TRAIN, progress=False), learn.model, head="committee", warm_start=True)
    again.fine_tune(1)
    assert (probabilities(again, TEST[0]).argmax(1) == TEST[1]).mean() > 0.9


def test_the_peak_head_fits_frozen_features():
    study = compare(TRAIN, test=TEST, arch=net(8), heads=["peak"], frozen=True, progress=False)
    stored = study.results.store.y_score(study._job_of("peak"))
    assert (stored.argmax(1) == TEST[1]).mean() > 0.6
    assert probabilities(study.learner("peak"), TEST[0]) == pytest.approx(stored, abs=2e-3)


def test_on_shuffled_labels_neither_the_score_nor_the_held_out_one_is_flattered():
    rng, values, held_out = np.random.default_rng(0), [], []
    for _ in range(3):
        study = chosen((rng.integers(0, 255, (120, 8, 8), dtype=np.uint8), rng.permutation(120) % 2), metric="auc")
        values.append(study.score.value)
        held_out.append(study.runs.query("head == 'committee'")["valid_auc"].mean())
    assert np.mean(values) < 0.57 and np.mean(held_out) < 0.57


@pytest.mark.parametrize("fine_tune", [False, True])
def test_every_arm_and_its_model_decide_by_the_metrics_rule(fine_tune):
    (pictures, grades), test = graded(120, shares=(0.7, 0.2, 0.1)), graded(60, seed=1, shares=(0.7, 0.2, 0.1))
    network = tiny_net(8, 4)
    nn.init.normal_(network.stem[1].bias)
    study = chosen((pictures, grades), test=test, arch=network, metric="balanced_accuracy", fine_tune=fine_tune)
    for arm, reported in study.table.set_index("arm")["balanced_accuracy"].items():
        learn = study.learner(arm)
        shares = np.bincount(learn.dls.train_ds.labels) / len(learn.dls.train_ds)
        by_hand = (probabilities(learn, test[0]) / shares).argmax(1)
        assert reported == pytest.approx(balanced_accuracy_score(test[1], by_hand), abs=0.01)
        assert [learn.predict(picture)[0] for picture in test[0][:5]] == list(map(str, by_hand[:5]))


def test_a_committee_needs_a_pretrained_network(dls):
    with pytest.raises(ValueError, match="pretrained"):
        head_learner(dls, tiny_net(), "committee")
    with pytest.raises(ValueError, match="pretrained"):
        compare(TRAIN, heads=["committee"])


@pytest.mark.report
def test_after_a_correction_only_new_images_are_embedded_and_the_earlier_result_is_kept():
    source = write_table(60)
    first = chosen(source, folds=2, out="study")
    then, model = Study.open("study").predictions, Path("study/model.safetensors").read_bytes()
    Path("study/notes.csv").write_text("mine", encoding="utf-8")

    table = pd.read_csv(source)
    table.loc[0, "grade"] = (table["grade"][0] + 1) % 3
    table.loc[len(table)] = "new.png", 1, 99
    Image.fromarray(IMAGES[0]).save("data/new.png")
    table.to_csv(source, index=False)
    with patch.object(embedding, "_embed", wraps=embedding._embed) as embed:
        second = chosen(source, folds=2, out="study")

    assert [len(call.args[1]) for call in embed.call_args_list] == [1]
    assert len(second.predictions) == 61
    assert "before 1 label(s) were changed and 1 images were added" in second.methods
    for earlier in first, Study.open("study/earlier-1"):
        pd.testing.assert_frame_equal(earlier.predictions, then)
    assert Path("study/earlier-1/model.safetensors").read_bytes() == model and Path("study/notes.csv").exists()
    assert chosen(source, out="study").methods == second.methods and not Path("study/earlier-2").exists()


def test_other_data_in_the_same_folder_are_still_refused():
    chosen(write_table(40), folds=2, heads=["trained"], out="study")
    with pytest.raises(ValueError, match="holds another study"):
        chosen(TRAIN, folds=2, out="study")
    assert not Path("study/earlier-1").exists()
