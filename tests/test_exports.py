"""Learners that earlier releases exported still open, wherever their classes have moved since."""

import json
import pickle
from pathlib import Path

import pytest
from fastai.learner import load_learner
from helpers import IMAGES, run_python
from PIL import Image

from outheads import image_dls
from outheads.compat.pickles import MOVED, RENAMED
from outheads.training.predictor import temperature_of

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:Calibration undoes")
EXPORTS = Path(__file__).with_name("stored") / "exports"
EXPECTED = json.loads((EXPORTS / "expected.json").read_text())
# Every class and function of ours that a release can have pickled. Add to it when a learner can hold a new one.
PATHS = (EXPORTS / "paths.txt").read_text().split()


def unpickled(path):
    module, name = path.rsplit(".", 1)
    return pickle.loads(f"c{module}\n{name}\n.".encode())


@pytest.mark.parametrize("path", PATHS)
def test_a_pickled_path_leads_to_its_object(path):
    """If this fails after a move, add the old path to the tables in compat/pickles."""
    new = RENAMED.get(path.removeprefix("outheads."), path)
    assert unpickled(path).__name__ == new.rpartition(".")[2]


def test_the_tables_hold_nothing_that_no_pickle_needs():
    paths = {path.removeprefix("outheads.") for path in PATHS}
    assert set(RENAMED) <= paths
    assert set(MOVED) <= {path.rpartition(".")[0] for path in paths}


def test_two_metrics_of_one_name_are_not_confused():
    assert unpickled("outheads.tasks.classes.auc") is not unpickled("outheads.tasks.multilabel.auc")
    assert unpickled("outheads.tasks.classes.auc").__module__ == "outheads.tasks.classification"


@pytest.mark.parametrize("name", EXPECTED)
def test_an_old_export_predicts_as_it_did_and_can_be_exported_again(name):
    Image.fromarray(IMAGES[1]).convert("RGB").resize((20, 16)).save("one.png")
    learn = load_learner(EXPORTS / f"{name}.pkl")
    learn.export("again.pkl")
    for each in learn, load_learner("again.pkl"):
        _, decided, p = each.predict("one.png")
        assert p.tolist() == pytest.approx(EXPECTED[name]["p"], rel=1e-4, abs=1e-4)
        assert float(decided) == pytest.approx(EXPECTED[name]["decided"], rel=1e-4)


def test_training_undoes_an_old_exports_temperature():
    learn = load_learner(EXPORTS / "mirror-heat-threshold.pkl")
    learn.dls = image_dls((IMAGES[:40], [0, 1] * 20), progress=False)
    assert temperature_of(learn) == 2.5
    with pytest.warns(UserWarning, match="Training undoes the"):
        learn.fit(1)
    assert temperature_of(learn) == 1


@pytest.mark.slow
def test_an_old_export_opens_in_a_process_that_has_not_imported_outheads():
    code = f"from fastai.learner import load_learner; print(load_learner({str(EXPORTS / 'all-views.pkl')!r}).dls.c)"
    assert run_python(code).strip() == "3"
