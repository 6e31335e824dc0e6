"""`embed`, and the committee as a scikit-learn estimator."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from released import STORED
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from test_choose import TEST, TRAIN, chosen, features_of, frozen, net, write_table
from test_rules import graded

from outheads import CommitteeClassifier, CommitteeRegressor, embed
from outheads.cli import main
from outheads.training import embedding

pytestmark = pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")


@pytest.mark.parametrize("estimator", [CommitteeClassifier(), CommitteeRegressor()], ids=repr)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator, on_skip=None)


def test_the_matrix_is_what_the_networks_head_is_given():
    study = frozen(TRAIN, test=TEST)
    features = embed({"train": TRAIN, "test": TEST}, arch=net())
    assert np.asarray(features[90:]) == pytest.approx(features_of(study, TEST[0]), abs=1e-4)
    assert features.labels.tolist() == [*TRAIN[1], *TEST[1]] and features.groups is None


def test_choose_is_embed_and_the_estimator():
    train, test = graded(120), graded(60, seed=1)
    study = chosen(train, test=test, metric="kappa", heads=["committee"])
    inner = study.arms[0].data.folds[0].inner
    features, rows = embed({"train": train, "test": test}, arch=net()), np.arange(120)
    splits = [(np.setdiff1d(rows, part), part.numpy()) for part in inner]
    fitted = CommitteeClassifier(metric="kappa", cv=splits).fit(features[:120], features.labels[:120])
    stored = study.results.store.y_score(study._job_of("committee"))
    assert fitted.predict_proba(features[120:]) == pytest.approx(stored, abs=1e-4)
    theirs = cohen_kappa_score(test[1], fitted.predict(features[120:]), weights="quadratic")
    assert theirs == pytest.approx(study.table.set_index("head").loc["committee", "kappa"])


def test_features_go_through_splitters_and_pipelines():
    table = embed(write_table(20), arch=net())
    assert len(set(table.groups)) == 10 and Path(table.ids[0]).name == "0.png"
    features, groups = embed(TRAIN, arch=net()), np.arange(90) // 2
    for estimator in CommitteeClassifier(), make_pipeline(StandardScaler(), CommitteeClassifier()):
        scores = cross_val_score(estimator, features, features.labels, groups=groups, cv=GroupKFold(2))
        assert scores.mean() > 0.75
    fitted = make_pipeline(CommitteeRegressor()).fit(features, features.labels * 10.0)
    assert fitted.score(features, features.labels * 10.0) > 0.5 and len(fitted[0].weights_) == len(features.names)


def test_inner_folds_keep_patients_together():
    """Each patient's images are near-copies with one random label, which only recognising the patient predicts."""
    rng, groups = np.random.default_rng(0), np.arange(160) // 4
    x, y = rng.normal(size=(40, 100))[groups] + 0.1 * rng.normal(size=(160, 100)), rng.permutation(40)[groups] % 2
    right = [
        (CommitteeClassifier().fit(x, y, each).committee_.logits.argmax(1).numpy() == y).mean()
        for each in (None, groups)
    ]
    assert right[0] > 0.95 and right[1] < 0.75


def test_named_grades_are_put_in_order():
    rng = np.random.default_rng(0)
    grades = rng.integers(3, size=200)
    x, y = (grades + 0.3 * rng.normal(size=200))[:, None], np.array(["none", "mild", "severe"])[grades]
    fitted = CommitteeClassifier(task="grades").fit(x, y)
    assert fitted.score(x, y) > 0.8 and (fitted.classes_[fitted.predict_proba(x).argmax(1)] == fitted.predict(x)).all()


@pytest.mark.filterwarnings("error:Left out")
def test_the_cache_goes_by_content_and_needs_no_labels():
    Path("loose").mkdir()
    for i in range(6):
        Image.fromarray(TRAIN[0][i]).save(f"loose/{i}.png")
    network = str(STORED / "vit")
    first = embed("loose", arch=network, out="cache")
    assert first.labels is None and len(first) == 6
    with patch.object(embedding, "_embed", wraps=embedding._embed) as embedded:
        second = embed([Image.fromarray(each) for each in TRAIN[0][6::-1]], arch=network, out="cache")
    assert [len(call.args[1]) for call in embedded.call_args_list] == [1]
    assert np.array_equal(np.asarray(second[1:])[::-1], np.asarray(first))


def test_features_that_were_made_otherwise_are_refused():
    features = embed(TRAIN, arch=net())
    fitted = CommitteeClassifier().fit(features, features.labels)
    for other in embed(TEST, arch=net(seed=1)), np.asarray(features):
        with pytest.raises(ValueError, match="not made as those in fit"):
            fitted.predict(other)


def test_the_command():
    source = write_table(20)
    assert main(["embed", source, "--arch", "small", "--out", "features", "--no-progress"]) == 0
    stored = np.load("features/features.npz")
    assert stored["labels"].tolist() == pd.read_csv(source)["grade"].tolist() and len(stored["features"]) == 20
