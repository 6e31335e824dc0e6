"""What earlier releases offered and stored keeps working."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
from fastai.learner import load_learner
from packaging.version import Version
from PIL import Image
from released import STORED

from outheads import Study, evaluate, open_model, predict

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:This study began")

# These were written under transformers 5.27, and an earlier release has other names for their layers.
needs_their_transformers = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="it was written under a later transformers"
)

UNFINISHED = {
    "cut-1": released.cut_study,
    "folds-1": released.folds_study,
    "masks-cut-1": released.masks_study,
    "folds-2": released.folds_study,
    "dense-3": released.dense_study,
    "tuned-cut-3": released.tuned_study,
    "tuned-cut-4": released.tuned_study,
}


def expected(name):
    return json.loads((STORED / "expected" / f"{name}.json").read_text())


def assert_runs(study, rows, tolerance, without=()):
    theirs = pd.DataFrame(rows).fillna(np.nan)
    theirs = theirs.drop(columns=theirs.filter(like="calibration_error").columns)  # it has been redefined
    theirs = theirs.drop(columns=list(without), errors="ignore")
    ours = study.runs[theirs.columns]
    pd.testing.assert_frame_equal(ours, theirs, check_dtype=False, rtol=0, atol=tolerance)


def positional(arguments):
    return [each.rstrip("=") for each in arguments if each.startswith("positional")]


def test_every_public_name_argument_and_flag_is_still_there():
    now = released.public_surface()
    for name, before in json.loads((STORED / "public.json").read_text()).items():
        assert name in now
        assert [each for each in before if each not in now[name] and f"{each}=" not in now[name]] == [], name
        assert positional(now[name])[: len(positional(before))] == positional(before), name
        required = [each for each in now[name] if each.startswith(("positional", "keyword")) and each[-1] != "="]
        assert set(required) <= set(before), f"{name} has a new argument without a default"


def test_what_the_guides_have_imported_still_imports():
    from outheads.data.demo import digits
    from outheads.plots import plot_ablation
    from outheads.recipes import RECIPES

    assert digits()[0].shape == (1797, 8, 8)
    assert callable(plot_ablation) and "sgd" in RECIPES


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_study_opens_whole(name):
    study = Study.open(STORED / name)
    assert_runs(study, expected(name)["runs"], 1e-9)
    assert "not finished" in str(study)
    assert 2 in study.curves.groupby(["head", "setting", "seed", "fold"]).size().tolist(), "the fit that was cut off"


def test_a_study_whose_source_is_now_read_otherwise_says_why_it_cannot_carry_on():
    folder = Path(shutil.copytree(STORED / "folds-1", "study"))
    with pytest.raises(ValueError, match="cannot carry on: it stored no splits.*choose another out"):
        released.folds_study(out=folder)
    assert (folder / "study.json").read_bytes() == (STORED / "folds-1/study.json").read_bytes()


@pytest.mark.report
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_their_transformers] * ("tuned" in name))
        for name in UNFINISHED
        if name != "folds-1"
    ],
)
def test_an_unfinished_study_resumes_by_its_original_call(name):
    folder = Path(shutil.copytree(STORED / name, "study"))
    finished = {path: path.read_bytes() for path in folder.glob("runs/*")}
    before = Study.open(folder).curves
    study = UNFINISHED[name](out=folder)
    assert finished == {path: path.read_bytes() for path in finished}, "a repeated run would have another wall time"
    assert len(before.drop(columns="head").merge(study.curves.drop(columns="head").drop_duplicates())) == len(before)
    assert_runs(study, expected(name)["finished"], 0.03, without=["arch", "arm"])  # processors round differently
    assert not list(folder.glob("checkpoints/*"))


def test_a_stored_learner_and_model_scale_deep_images_as_they_did():
    released.deep_digits()
    learners = {
        "deep-learner-1": load_learner(STORED / "deep-learner-1.pkl"),
        "deep-model-1": open_model(STORED / "deep-model-1.safetensors", arch=released.narrow_net),
    }
    for name, learn in learners.items():
        assert learn.predict("deep/0.png")[2].tolist() == pytest.approx(expected(name), abs=1e-4)


def test_a_stored_learner_for_masks_predicts_as_it_did():
    released.write_shapes("shapes", patients=1, slices=1)
    p = load_learner(STORED / "shapes-learner-1.pkl").predict("shapes/images/patient00_000.png")[2]
    assert p.mean((1, 2)).tolist() == pytest.approx(expected("shapes-learner-1"), abs=1e-4)


def test_a_stored_study_keeps_its_decision_and_its_model_the_threshold():
    study, then = Study.open(STORED / "sensitive-2"), expected("sensitive-2")
    assert_runs(study, then["runs"], 1e-9)
    assert (study.best, study.score.value) == (then["best"], pytest.approx(then["score"]))
    learn = study.learner(arch=released.narrow_net)
    label, _, p = learn.predict(released.IMAGES[0])
    assert (label, p.tolist()) == (then["label"], pytest.approx(then["p"], abs=1e-4))
    assert evaluate(learn).threshold == pytest.approx(then["threshold"])


def assert_predicts(learn, then):
    for image, (label, p) in zip(released.IMAGES, then, strict=False):
        ours, _, our_p = learn.predict(image)
        assert (ours, our_p.tolist()) == (label, pytest.approx(p, abs=1e-4))


def test_a_stored_choice_keeps_its_score_and_its_model():
    study, then = Study.open(STORED / "chosen-3"), expected("chosen-3")
    assert (study.best, study.score.value) == (then["best"], pytest.approx(then["score"][0]))
    assert study.predictions["predicted"].tolist() == then["predicted"]
    assert_predicts(open_model(STORED / "chosen-3/model.safetensors", arch=released.narrow_net), then["predictions"])


def test_a_model_from_colabs_transformers_opens_under_a_later_one():
    pytest.importorskip("transformers", minversion="5.15")
    assert_predicts(open_model(STORED / "colab-model-4.safetensors"), expected("colab-model-4"))


@needs_their_transformers
def test_a_stored_committee_keeps_its_score_its_members_its_model_and_its_flag():
    study, then = Study.open(STORED / "committee-4"), expected("committee-4")
    assert (study.best, study.score.value) == ("committee", pytest.approx(then["score"][0]))
    assert study.members["weight"].tolist() == pytest.approx(then["weights"])
    Image.new("L", (16, 8), 255).save("blank.png")
    for learn in open_model(STORED / "committee-4/model.safetensors"), load_learner(STORED / "committee-learner-4.pkl"):
        assert_predicts(learn, then["predictions"])
        assert predict(learn, "blank.png")["unfamiliar"].all()


@needs_their_transformers
def test_a_stored_fine_tuned_committee_keeps_its_scores_and_its_model():
    study, then = Study.open(STORED / "tuned-5"), expected("tuned-5")
    assert (study.best, study.score.value) == (then["best"], pytest.approx(then["score"][0]))
    assert study.table[study.metric].tolist() == pytest.approx(then["values"])
    assert_predicts(open_model(STORED / "tuned-5/model.safetensors"), then["predictions"])
    assert_predicts(load_learner(STORED / "tuned-learner-5.pkl"), then["tuned"])


def test_a_stored_model_keeps_its_covariates():
    released.deep_digits()
    rows = pd.DataFrame({"image": ["0.png", "1.png", "1.png"], "age": [45, 60, None], "sex": ["F", "M", "F"]})
    model = open_model(STORED / "covariates-model-5.safetensors", arch=released.narrow_net)
    for learn in model, load_learner(STORED / "covariates-learner-5.pkl"):
        found = predict(learn, rows, folder="deep").filter(like="p(").to_numpy()
        assert found == pytest.approx(np.array(expected("covariates-5")["probabilities"]), abs=1e-4)


@pytest.mark.parametrize("head", ["ordinal", "adjusted_ordinal", "dense"])
def test_a_stored_model_and_learner_keep_their_head_and_its_rule(head):
    then = expected("heads-3")[head]
    assert_predicts(open_model(STORED / f"{head}-model-3.safetensors", arch=released.narrow_net), then)
    assert_predicts(load_learner(STORED / f"{head}-learner-3.pkl"), then)


@pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")
@pytest.mark.parametrize(
    ("name", "call", "arch"),
    [
        pytest.param("rich-3", released.rich_study, None, marks=needs_their_transformers),
        ("threshold-3", released.threshold_study, released.narrow_net),
    ],
)
def test_a_stored_choice_says_what_it_said_and_the_same_call_gives_it_again(name, call, arch):
    then, stored = expected(name), Study.open(STORED / name)
    model, _, score = then["verdict"].partition(" (95% interval")[0].partition(". ")  # intervals are computed anew
    assert stored.verdict.startswith(model) and score in stored.verdict
    assert stored.methods.startswith(then["methods"].partition(", by cross-validation")[0].partition("spread")[0])
    assert_predicts(open_model(STORED / name / "model.safetensors", arch=arch), then["predictions"])
    for study in stored, call(out=shutil.copytree(STORED / name, "resumed")):
        assert (study.best, study.best.pool) == (then["best"], then["pool"])
        assert study.score.value == pytest.approx(then["score"][0])
        assert study.predictions["predicted"].tolist() == then["predicted"]
        assert_predicts(study.learner(arch=arch), then["predictions"])
