"""`evaluate` against scikit-learn and SciPy, for our learners and for fastai's own."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fv
from PIL import Image
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from torch import nn

from outheads import RECIPES, calibrate, evaluate, head_learner, image_dls, mask_dls, mask_report, open_model
from outheads.data.demo import write_shapes
from outheads.evaluation.evaluate import scored_by
from outheads.evaluation.intervals import leave_outs
from outheads.evaluation.scored import Scored
from outheads.evaluation.summary import Evaluation
from outheads.models.backbone import as_backbone
from outheads.plots import figure_bytes
from outheads.tasks.base import Task
from outheads.tasks.classification import Classes, Grades
from outheads.tasks.kinds import task_as_json, task_from_json
from outheads.tasks.metrics import Metric, own_metric
from outheads.training.predictor import deciding_task, set_temperature, y_score_on
from outheads.training.saved import model_card
from outheads.utils.files import write_tensors

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
approx = pytest.approx


def made_up(k=3, n=150, names=None, kind=Classes, **changes):
    rng = np.random.default_rng(0)
    y = rng.integers(k, size=n)
    p = np.exp(rng.normal(size=(n, k)) + 1.5 * np.eye(k)[y])
    task, ids = kind(tuple(names or map(str, range(k)))), [f"{i}.png" for i in range(n)]
    return replace(Scored(task, p / p.sum(1, keepdims=True), y, ids, [None] * n, pd.DataFrame()), **changes)


def values(evaluation, *names):
    return evaluation.table.loc[list(names), "value"].tolist()


def fitted(learn, epochs=3):
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return learn


def preds(learn, index=1):
    with learn.no_bar():
        return [each.numpy() for each in learn.get_preds(index)]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """120 noisy images of 60 patients. The ill ones are a little brighter."""
    root, rng, rows = tmp_path_factory.mktemp("images"), np.random.default_rng(0), []
    for i in range(120):
        patient, ill = i // 2, i // 2 % 2
        pixels = rng.normal(110 + 20 * ill + rng.normal(0, 14), 20, (8, 8, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{i}.png")
        row = {"file": str(root / f"{i}.png"), "label": ["healthy", "ill"][ill], "patient": f"p{patient}"}
        row |= {"split": ["train", "valid", "test"][patient // 20], "site": "ABC"[patient % 3], "age": 20.5 + patient}
        rows.append(row | {"tags": ["a", "a|b", "b|c", "c"][i % 4]})
    return pd.DataFrame(rows)


def ours(table, label="label", head="trained", **kwargs):
    dls = image_dls(table, images="/".join(table["file"][0].split("/")[:-1]), label_col=label, progress=False, **kwargs)
    return fitted(head_learner(dls, "small", head))


def theirs(table, block, y, n_out, **kwargs):
    splitter = fv.IndexSplitter(np.flatnonzero(table["split"] == "valid"))
    data = fv.DataBlock((fv.ImageBlock, block), get_x=fv.ColReader("file"), get_y=y, splitter=splitter)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, n_out))
    return fv.Learner(data.dataloaders(table, bs=32, num_workers=0), model, **kwargs)


@pytest.mark.parametrize("kind", [Classes, Grades])
def test_classes_match_sklearn(kind):
    scored = made_up(kind=kind)
    p, y, given, evaluation = scored.y_score, scored.y_true, scored.y_score.argmax(1), Evaluation(scored)
    expected = [sk.accuracy_score(y, given), sk.roc_auc_score(y, p, multi_class="ovr")]
    expected += [sk.average_precision_score(y, p), sk.f1_score(y, given, average="macro")]
    assert values(evaluation, "accuracy", "auc", "average_precision", "macro_f1") == approx(expected)
    assert evaluation.table.eval("low < value < high").all()
    for k, found in enumerate(evaluation.view.each):
        precision, recall, *_ = sk.precision_recall_fscore_support(y == k, given == k, labels=[True, False])
        ranks = sk.roc_auc_score(y == k, p[:, k]), sk.average_precision_score(y == k, p[:, k])
        assert [each.value for each in found.values()] == approx([*recall, *precision, *ranks])
    errors, distance = (
        evaluation.tables()[evaluation.view.worst_title],
        abs(given - y) if kind is Grades else given != y,
    )
    assert errors["example"][0] == f"{np.argmax(p.max(1) + distance)}.png"


def test_calibration_bins_match_sklearn():
    scored = made_up(2)
    true, claimed = calibration_curve(scored.y_true, scored.y_score[:, 1], n_bins=10)
    bins = Evaluation(scored).view.bins()
    assert bins["value"].tolist() == approx(true) and bins["probability"].tolist() == approx(claimed)


def test_copies_of_a_patient_add_no_certainty():
    once = made_up(2, 60)
    copies = once.subset(np.arange(60).repeat(5))
    grouped = Evaluation(replace(copies, groups=copies.ids)).table
    assert grouped.to_numpy() == approx(Evaluation(once).table.to_numpy(), abs=1e-6)
    assert (Evaluation(copies).table.eval("high - low") < grouped.eval("high - low")).all()


def test_three_of_three_is_not_certain():
    y = (np.arange(100) < 3).astype(int)
    found = Evaluation(made_up(2, 100, y_true=y, y_score=np.eye(2)[y])).table
    assert found.loc["sensitivity", "low"] == approx(stats.binomtest(3, 3).proportion_ci().low)
    assert found.loc["auc", "low"] < 0.5 and found.loc["balanced_accuracy", "low"] < 0.8


@pytest.mark.parametrize("k, n", [(2, 10), (3, 10), (2, 1)])
def test_absent_classes_are_nan(k, n):
    evaluation = Evaluation(made_up(k, n, y_true=np.zeros(n, int)))
    assert np.isnan(values(evaluation, "auc", "average_precision")).all()
    assert evaluation.tables()["Each class"]["sensitivity"][1] == "–"
    assert list(evaluation.figures())[:2] == ["Confusion matrix", "Calibration"]


@pytest.mark.parametrize("positive", ["0", "1"])
@pytest.mark.parametrize("wanted", [0.5, 0.9, 1])
def test_threshold_is_the_best_point_of_the_roc_curve(positive, wanted):
    scored = made_up(2)
    scored = replace(scored, y_score=scored.y_score.round(2))  # with ties
    task = scored.task.at_sensitivity(scored.y_score, scored.y_true, wanted, positive)
    true, scores = scored.y_true == int(positive), scored.y_score[:, int(positive)]
    alarms, hits, cuts = sk.roc_curve(true, scores, drop_intermediate=False)
    i = np.flatnonzero(alarms == alarms[np.argmax(hits >= wanted)])[-1]
    expected = [hits[i], 1 - alarms[i], sk.accuracy_score(true, scores >= cuts[i])]
    expected.append(sk.average_precision_score(true, scores))
    evaluation = Evaluation(replace(scored, task=task))
    assert values(evaluation, "sensitivity", "specificity", "accuracy", "average_precision") == approx(expected)
    assert task_from_json(json.loads(json.dumps(task_as_json(task)))) == task
    assert task_as_json(scored.task) == {"name": "classes", "names": ("0", "1")}


def test_given_decisions_overrule_the_task():
    scored = made_up(2)
    evaluation = Evaluation(replace(scored, decisions=scored.y_true))
    assert values(evaluation, "accuracy", "sensitivity") == [1, 1]
    assert values(evaluation, "log_loss") == approx([sk.log_loss(scored.y_true, scored.y_score)])
    assert evaluation.by(np.arange(150) % 2).loc[("1", "accuracy"), "value"] == 1


def test_odd_names_are_drawn_and_escaped():
    evaluation = Evaluation(made_up(2, names=["$5_{$", "_<b>$x^{$"], picture=lambda _: Image.new("L", (8, 8))))
    html = evaluation._repr_html_()
    assert "<b>" not in html and "&lt;b&gt;" in html and "$5_{$" in repr(evaluation)
    assert len(evaluation.figures()) == 6


def test_a_score_is_the_tables_and_rests_on_the_rarer_class():
    y = (np.arange(102) < 2).astype(int)
    evaluation = Evaluation(made_up(2, 102, y_true=y, y_score=np.eye(2)[y]))
    for name, row in evaluation.table.iterrows():
        assert list(evaluation.score(name)) == approx(row.tolist(), nan_ok=True)
    assert evaluation.score("average_precision").low < 0.2
    assert evaluation.score(Classes.metric("auc")).low < 0.5
    with pytest.raises(ValueError, match="metric"):
        evaluation.score("dice")


def test_an_own_metric_has_an_interval_without_its_function():
    mine = own_metric(lambda y, p: sk.matthews_corrcoef(y, p.argmax(1)), True)
    running = made_up(deciding=mine)
    found, draws = (
        Evaluation(running).score(mine),
        mine.function(running.y_score, running.y_true, leave_outs(running.patients, 40)),
    )
    assert found.low < found.value < found.high and len(draws) == 41
    assert found.value == approx(sk.matthews_corrcoef(running.y_true, running.y_pred))
    reopened = Evaluation(made_up(deciding=replace(mine, function=None), deciding_draws=draws))
    assert reopened.table.iloc[0].tolist() == list(found)
    assert reopened.table_by(np.arange(150) % 2).equals(Evaluation(made_up()).table_by(np.arange(150) % 2))


def test_a_new_task_needs_no_hooks():
    class Count(Task):
        metrics = (Metric("error", lambda p, y, w: w @ abs(p - y)[:, 0]),)

    truth = np.arange(5.0)[:, None]
    evaluation = Evaluation(Scored(Count(("n",)), 2 * truth, truth, list("abcde"), [None] * 5, pd.DataFrame()))
    assert values(evaluation, "error") == [2] and figure_bytes(evaluation.plot()).startswith(b"\x89PNG")


def test_our_threshold_comes_from_validation_and_stays_with_the_model(table, tmp_path):
    learn = ours(table, head="ensemble")
    shared, test = learn.dls, table[table["split"] == "test"]
    evaluation = evaluate(learn, split="test", sensitivity=0.3)
    assert evaluation.threshold == evaluate(learn, sensitivity=0.3).threshold
    p, y = preds(learn, 2)
    given = p[:, 1] >= evaluation.threshold
    assert (given != p.argmax(1)).any() and "positive class is 'ill'" in repr(evaluation)
    assert values(evaluation, "sensitivity") == approx([sk.recall_score(y, given)])

    evaluation.apply(learn).export(tmp_path / "learner.pkl")
    write_tensors(tmp_path / "model", learn.model.state_dict(), model_card(learn, as_backbone("small"), "ensemble"))
    changed = np.argmax(given != p.argmax(1))
    expected = np.array(["healthy", "ill"])[given.astype(int)]
    for each in (learn, fv.load_learner(tmp_path / "learner.pkl"), open_model(tmp_path / "model")):
        assert each.predict(test["file"].iloc[changed])[0] == expected[changed]
        assert deciding_task(each).table(p)["predicted"].tolist() == expected.tolist()
    assert evaluate(learn, split="test").table.equals(evaluation.table)
    assert shared.valid_ds.task.threshold is None

    with pytest.warns(UserWarning, match="Training undoes the threshold"):
        fitted(learn, 1)
    assert evaluate(learn).threshold is None
    evaluate(learn, sensitivity=0.9).apply(learn)
    with pytest.warns(UserWarning, match="Calibration undoes the threshold"):
        set_temperature(learn, 2.0)
    assert evaluate(learn).threshold is None


def test_breakdown_by_the_tables_columns(table):
    learn, valid = ours(table), table[table["split"] == "valid"]
    calibrate(learn).apply(learn)
    evaluation, (p, y) = evaluate(learn), preds(learn)
    assert values(evaluation, "log_loss") == approx([sk.log_loss(y, p)], rel=1e-4)
    assert evaluation.scored.groups == valid["patient"].tolist()
    at_b = (valid["site"] == "B").to_numpy()
    found = evaluation.by("site").loc["B", "auc"]
    assert found[["value", "count", "patients"]].tolist() == approx([sk.roc_auc_score(y[at_b], p[at_b, 1]), 12, 6])
    assert evaluation.by(table.set_index("file")["site"][::-1]).equals(evaluation.by("site"))
    assert evaluation.table_by("age")["age"].tolist() == [
        "40.5 to 44.5",
        "45.5 to 49.5",
        "50.5 to 54.5",
        "55.5 to 59.5",
    ]
    with pytest.raises(ValueError, match="120 values, and 40 examples"):
        evaluation.by(table["site"])
    with pytest.raises(ValueError, match="'Site', and the columns are"):
        evaluation.by("Site")


def test_patients_are_scored_as_one(table):
    learn = ours(table, per_patient=True)
    p, y = preds(learn)
    evaluation = evaluate(learn)
    assert evaluation.scored.y_score == approx(p.reshape(20, 2, 2).mean(1))
    assert evaluation.scored.y_true.tolist() == y[::2].tolist()
    assert set(evaluation.scored.columns["tags"]) == {"mixed"}


def test_evaluate_predicts_as_a_study_does_and_heeds_callbacks(table):
    learn = set_temperature(ours(table, recipe="strong"), 2.0)
    y_score = y_score_on(learn, learn.dls.valid_ds).numpy()
    assert evaluate(learn).scored.y_score == approx(y_score, abs=1e-6)
    learn.add_cb(fv.Callback(after_pred=lambda cb: setattr(cb.learn, "pred", cb.pred.flip(1))))
    assert evaluate(learn).scored.y_score == approx(y_score[:, ::-1], abs=1e-6)


def test_ten_crops_are_used(table):
    learn = ours(table, size=8, recipe=replace(RECIPES["sgd"], short_side=(280, 300), ten_crop=True))
    assert evaluate(learn).scored.y_score == approx(preds(learn)[0], abs=1e-6)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.filterwarnings("ignore:The .* set has no images")
def test_regression(table, own):
    learn = ours(table, "age") if own else theirs(table, fv.RegressionBlock, fv.ColReader("age"), 1)
    p, y = (each.ravel() for each in preds(learn))
    evaluation, errors = evaluate(learn), p - y
    expected = [sk.mean_absolute_error(y, p), sk.r2_score(y, p), errors.mean() - 1.96 * errors.std(ddof=1)]
    assert values(evaluation, "mae", "r2", "lower_limit") == approx(expected, rel=1e-4)
    assert list(evaluation.figures()) == ["Predicted against true", "Residuals", "Largest errors"]
    with pytest.raises(ValueError, match="need two classes"):
        evaluate(learn, sensitivity=0.9)


@pytest.mark.parametrize("own", [True, False])
def test_several_labels(table, own):
    reader, loss = fv.ColReader("tags", label_delim="|"), fv.BCEWithLogitsLossFlat(thresh=0.45)
    learn = ours(table, "tags") if own else theirs(table, fv.MultiCategoryBlock, reader, 3, loss_func=loss)
    p, y = preds(learn)
    evaluation = evaluate(learn)
    expected = [sk.roc_auc_score(y, p), sk.f1_score(y, p > (0.5 if own else 0.45), average="macro")]
    assert values(evaluation, "auc", "macro_f1") == approx(expected)
    assert evaluation.tables()["Each label"].set_index("label")["count"].to_dict() == {"a": "20", "b": "20", "c": "20"}


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), nn.functional.cross_entropy])
def test_anyones_classifier(table, tmp_path, loss):
    learn = theirs(table, fv.CategoryBlock, fv.ColReader("label"), 2, loss_func=loss)
    valid, (p, y) = table[table["split"] == "valid"], preds(learn)
    evaluation = evaluate(learn, groups="patient", sensitivity=1, positive="healthy")
    assert values(evaluation, "auc", "sensitivity") == approx([sk.roc_auc_score(y, p[:, 1] - p[:, 0]), 1])
    assert evaluation.scored.ids == valid["file"].tolist() and "of 20 patients" in repr(evaluation)
    assert np.array_equal(evaluation.scored.picture(3), Image.open(valid["file"].iloc[3]))
    assert evaluate(learn, split="train").scored.y_true.tolist() == [0, 0, 1, 1] * 20

    evaluation.apply(learn).export(tmp_path / "learner.pkl")
    loaded = fv.load_learner(tmp_path / "learner.pkl")
    assert loaded.predict(valid["file"].iloc[np.argmax((p[:, 1] - p[:, 0]) - 99 * y)])[0] == "healthy"
    again = evaluate(loaded, dl=loaded.dls.test_dl(valid, with_labels=True), groups=valid["patient"])
    assert again.table.to_numpy() == approx(evaluation.table.to_numpy(), nan_ok=True)
    with pytest.raises(ValueError, match="no labels"):
        evaluate(loaded, dl=loaded.dls.test_dl(valid))


def test_masks(tmp_path):
    root = write_shapes(tmp_path / "shapes", patients=6, slices=2)
    learn = head_learner(mask_dls(root / "images", root / "masks", valid_pct=0.5, progress=False), "small")
    evaluation = evaluate(learn)
    expected = mask_report(learn).groupby("class", sort=False)["dice"].mean()
    assert [each.value for each in evaluation.view.each("dice")] == approx(expected.tolist())
    assert list(evaluation.figures()) == ["Dice by class", "Worst scans"]


def test_anyones_masks():
    x, y = torch.randn(6, 3, 8, 8), torch.randint(2, (6, 8, 8))
    dls = fv.DataLoaders.from_dsets(*[list(zip(x, y, strict=True))] * 2, bs=2, num_workers=0)
    learn = fv.Learner(dls, nn.Conv2d(3, 2, 1), loss_func=fv.CrossEntropyLossFlat(axis=1))
    pairs = zip(y.numpy(), preds(learn)[0].argmax(1), strict=True)
    dice = [sk.f1_score(a.ravel(), b.ravel()) for a, b in pairs]
    assert values(evaluate(learn), "dice") == approx([np.mean(dice)])


def test_stored_scores_stand_in_for_empty_loaders(table):
    learn = ours(table)
    stored = {split: replace(scored_by(learn, split), picture=None) for split in ("valid", "test")}
    expected = evaluate(learn, split="test", sensitivity=0.8).table
    learn.dls = learn.dls.new_empty()
    with pytest.raises(ValueError, match="has no valid data"):
        evaluate(learn)
    learn.stored_scores = stored.get
    evaluation = evaluate(learn, split="test", sensitivity=0.8)
    assert evaluation.table.equals(expected) and "Most confident errors" not in evaluation.figures()
    assert deciding_task(evaluation.apply(learn)).threshold == evaluation.threshold


def test_vision_learner_on_files(table):
    label = dict(zip(table["file"], table["label"], strict=True))
    data = fv.DataBlock((fv.ImageBlock, fv.CategoryBlock), get_y=label.get, batch_tfms=fv.aug_transforms())
    dls = data.dataloaders(table["file"].tolist(), bs=32, num_workers=0)
    learn = fv.vision_learner(dls, fv.resnet18, pretrained=False)
    evaluation, (p, y) = evaluate(learn), preds(learn)
    assert values(evaluation, "auc") == approx([sk.roc_auc_score(y, p[:, 1])])
    assert evaluation.scored.ids == list(dls.valid_ds.items) and len(evaluation.figures()) == 6
    assert evaluate(learn, split="train").table.equals(evaluate(learn, split="train").table)  # no augmentation


def test_columns_of_a_table_of_pixels(tmp_path):
    pixels = pd.DataFrame(np.random.default_rng(0).integers(256, size=(20, 64))).add_prefix("pixel")
    pixels.assign(label=[0, 1] * 10, site=["A", "B"] * 10).to_csv(tmp_path / "rows.csv", index=False)
    cases = image_dls(tmp_path / "rows.csv", progress=False).train_ds.cases
    assert {(case.label, case.columns["site"]) for case in cases} == {("0", "A"), ("1", "B")}


def test_an_overstated_class_shows_in_the_calibration_error():
    "The likeliest class is as likely as is said, but the rest goes to the wrong one."
    y = np.repeat([0, 1, 2], [700, 250, 50])
    evaluation = Evaluation(made_up(3, 1000, y_true=y, y_score=np.tile([0.7, 0.05, 0.25], (1000, 1))))
    value, low, high = evaluation.score("calibration_error")
    assert value == approx(0.2) and 0.15 < low < high < 0.25
    assert "ratio is 5 for '1', 0.2 for '2'" in repr(evaluation)


def test_what_is_shared_names_nobody():
    ids = [f"Ann Lee {i}.png" for i in range(150)]
    evaluation = Evaluation(
        made_up(2, names=["猫", "狗"], ids=ids, groups=ids, picture=lambda _: Image.new("L", (8, 8)))
    )

    def text(tables, figures):
        return "".join([*map(str, tables.values()), *(figure_bytes(each, "svg").decode() for each in figures.values())])

    shared = text(evaluation.tables(private=False), evaluation.figures(private=False))
    assert "Ann" not in shared and ">猫<" in shared and "LastResort" not in shared
    assert "Ann" in text(evaluation.private_tables(), {}) and "Ann" in text({}, evaluation.private_figures())
