"""Decision rules and the heads that carry them; thresholds; and what the classes' names say."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.learner import load_learner
from helpers import quick, tiny_net
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score, balanced_accuracy_score, cohen_kappa_score, log_loss
from torch import nn

from outheads import fold, get_head, head_learner, image_dls, make_head, open_model, settle, to_onnx
from outheads.compat.models import current_card
from outheads.compat.states import predict_as_stored
from outheads.heads.decisions import ByCuts, ByShares, ByThreshold
from outheads.models.backbone import as_backbone
from outheads.tasks.classification import Classes, Grades
from outheads.tasks.kinds import task_from_json
from outheads.tasks.metrics import own_metric
from outheads.tasks.names import evident_positive, grade_order
from outheads.tasks.rules import rule_of, threshold_for
from outheads.tasks.segmentation import Masks
from outheads.training.predictor import deciding_task, keep_threshold, set_temperature, y_score_on
from outheads.training.saved import model_card
from outheads.utils.files import write_tensors

STORED = Path(__file__).with_name("stored")
RULED = ["adjusted", "ordinal", "expected", "adjusted_ordinal"]


def graded(n, shares=(0.55, 0.25, 0.15, 0.05), seed=0):
    """Images whose brightness is a noisy sign of their grade."""
    rng = np.random.default_rng(seed)
    grades = rng.choice(len(shares), n, p=shares)
    levels = 90 + 20 * grades + 20 * rng.standard_normal(n)
    return (levels[:, None, None] + 8 * rng.standard_normal((n, 8, 8))).clip(0, 255).astype(np.uint8), grades


def fitted(head, epochs=3, **options):
    torch.manual_seed(0)
    dls = image_dls(graded(500), recipe="sgd:shift=0,lr=0.03", bs=50)
    learn = head_learner(dls, tiny_net(8, 4), head, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return learn


def decisions(learn, images):
    with learn.no_bar():
        return learn.get_preds(dl=learn.dls.test_dl(list(images)), with_decoded=True)[2].numpy()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["ordinal", "expected"])
def test_cuts_give_the_held_out_shares_and_keep_the_order_of_the_scores(name, seed):
    torch.manual_seed(seed)
    n_grades = 2 + seed
    head, x, labels = make_head(name, 6, n_grades), torch.randn(500, 6), torch.randint(n_grades, (500,))
    settle(nn.Sequential(head), torch.zeros(9, dtype=torch.long), [x], held_out_labels=labels)
    given = head.rule(head(x))
    assert (given.bincount() - labels.bincount()).abs().max() <= 1
    assert (given[(head(x).softmax(1) @ torch.arange(n_grades).float()).argsort()].diff() >= 0).all()


def test_adjusted_is_the_plain_head_with_probabilities_divided_by_shares():
    plain, adjusted = fitted("trained"), fitted("adjusted")
    images, grades = graded(600, seed=1)
    with plain.no_bar():
        p = plain.get_preds(dl=plain.dls.test_dl(list(images)))[0].numpy()
        assert np.allclose(adjusted.get_preds(dl=plain.dls.test_dl(list(images)))[0], p, atol=1e-5)
    given = decisions(adjusted, images)
    assert (given == (p / plain.dls.train_ds.labels.bincount().numpy()).argmax(1)).mean() > 0.99
    assert balanced_accuracy_score(grades, given) > balanced_accuracy_score(grades, p.argmax(1)) + 0.05


def test_ordinal_learns_from_scratch_and_its_rule_survives_export_and_folding():
    learn, (images, grades) = fitted("ordinal", cbs=MixUp(0.1)), graded(300, seed=1)
    given = decisions(learn, images)
    assert cohen_kappa_score(grades, given, weights="quadratic") > 0.55
    learn.export("model.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        assert (decisions(load_learner("model.pkl"), images) == given).all()
    x = learn.dls.valid.one_batch()[0].as_subclass(torch.Tensor)
    assert fold(learn.model).fc.rule == get_head(learn.model).rule
    assert torch.allclose(fold(learn.model)(x), learn.model.eval()(x), atol=1e-4)


def test_predicting_leaves_the_cuts_alone():
    learn = fitted("expected")
    cuts = get_head(learn.model).rule
    decisions(learn, graded(50, shares=(0, 0, 0, 1))[0])
    assert get_head(learn.model).rule == cuts


def test_class_weights_are_not_corrected_for_twice():
    counts = image_dls(graded(500)).train_ds.labels.bincount()
    learn = fitted("adjusted", loss_func=nn.CrossEntropyLoss(weight=100 / counts))
    assert get_head(learn.model).rule.shares == pytest.approx([0.25] * 4, abs=1e-4)


def test_a_head_that_was_trained_without_its_rule_says_so():
    head = make_head("adjusted", 3, 2)
    head(torch.randn(4, 3)).sum().backward()
    with pytest.warns(UserWarning, match="no rule yet"):
        head.eval()


def test_a_study_shows_the_plain_head_with_the_same_rule_beside_ordinal():
    study = quick(graded(300), heads=["ordinal"], per_class=None, metric="kappa", epochs=1, seeds=1)
    assert study.table["head"].tolist() == ["trained", "ordinal", "expected"]
    assert get_head(study.learner("ordinal").model).settled


@pytest.mark.parametrize("name", RULED)
def test_probabilities_add_up_to_each_grades_share_and_every_way_to_predict_decides_alike(name):
    learn, (images, grades) = fitted(name, epochs=20), graded(400, seed=1)
    loss, rule = learn.loss_func, get_head(learn.model).rule
    with learn.no_bar():
        p, _, given = learn.get_preds(dl=learn.dls.test_dl(list(images)), with_decoded=True)
        overruled = int((given != p.argmax(1)).nonzero()[0])
        assert learn.predict(images[overruled])[1] == given[overruled]
        learn.get_preds(with_loss=True, with_decoded=True)
    assert learn.loss_func is loss and loss.reduction == "mean"
    assert p.mean(0).numpy() == pytest.approx(np.bincount(grades) / 400, rel=0.5)
    assert torch.equal(given, rule(p))
    assert (deciding_task(learn).decisions(p.double().numpy()) == given.numpy()).all()

    write_tensors(Path("model.safetensors"), learn.model.state_dict(), model_card(learn, as_backbone(net), name))
    assert (decisions(open_model("model.safetensors", arch=net), images) == given.numpy()).all()


def net():
    return tiny_net(8, 4)


@pytest.mark.parametrize("name", ["adjusted", "ordinal"])
def test_an_onnx_file_decides_by_the_rule(name):
    learn, (images, _) = fitted(name), graded(30, seed=1)
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    p, given = zip(*(session.run(None, {"image": image[..., None]}) for image in images), strict=True)
    assert (np.array(given) == decisions(learn, images)).all()
    assert (np.array(given) != np.argmax(p, axis=1)).any()


def test_cuts_follow_a_temperature():
    learn = fitted("ordinal")
    images = graded(200, seed=1)[0]
    before, cuts = decisions(learn, images), get_head(learn.model).rule
    set_temperature(learn, 3.0)
    assert get_head(learn.model).rule != cuts
    assert (decisions(learn, images) == before).mean() > 0.98


def test_a_threshold_overrides_the_heads_rule_until_training_drops_it():
    images, grades = graded(200, shares=(0.8, 0.2))
    learn = head_learner(image_dls((images, grades), bs=50), tiny_net(8, 2), "adjusted")
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
        keep_threshold(learn, ByThreshold(0.0, positive=0))
        assert not decisions(learn, images).any()
        with pytest.warns(UserWarning, match="undoes the threshold"):
            learn.fit(1)
    assert rule_of(learn.loss_func) is None and isinstance(deciding_task(learn).rule, ByShares)


def test_cuts_never_overrule_a_sure_grade():
    grades = torch.tensor([0] * 20 + [1] * 30 + [2] * 50)
    p = (12 * torch.eye(3)[grades] + torch.randn(100, 3)).softmax(1)
    assert torch.equal(ByCuts.fitted(torch.ones(3), p, torch.arange(3))(p), grades)


def test_masks_are_decided_by_the_rule():
    logits = torch.tensor([0.8, 0.2]).log().reshape(1, 2, 1, 1).expand(1, 2, 3, 3)
    plain = Masks(("background", "vessel"))
    tallies = [task.tally(logits, torch.ones(1, 3, 3).long()) for task in (plain, plain.deciding_by(ByShares((9, 1))))]
    dice = plain.metric("dice")
    assert [plain.tallied_score([each], dice) for each in tallies] == [0, 1]


def test_scores_of_decisions_follow_the_rule_and_scores_of_probabilities_do_not():
    learn = fitted("adjusted")
    task, valid = deciding_task(learn), learn.dls.valid_ds
    p, y = y_score_on(learn, valid).double().numpy(), task.y_true(valid.cases)
    given = (p / learn.dls.train_ds.labels.bincount().numpy()).argmax(1)
    scores = task.scores(p, y)
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(y, given))
    assert scores["log_loss"] == pytest.approx(log_loss(y, p), abs=1e-5)
    own = own_metric(lambda y, p: cohen_kappa_score(y, p.argmax(1)), True)
    assert task.score(own, p, y) == pytest.approx(cohen_kappa_score(y, given))
    assert task.score(own_metric(lambda y, p: p[:, 3].mean(), True), p, y) == pytest.approx(p[:, 3].mean())


@pytest.mark.parametrize("name", RULED)
def test_a_state_of_format_3_keeps_its_decisions_and_a_model_file_its_logits(name):
    stored = load_file(STORED / "ruled-heads-3.safetensors")
    old = {key.replace(name, "0", 1): value for key, value in stored.items() if key.startswith(f"{name}.")}
    model, x, then = nn.Sequential(make_head(name, 3, 4)).eval(), stored["x"], stored[f"logits.{name}"]
    model.load_state_dict(old)
    assert torch.equal(model[0].rule(model(x)), then.argmax(1))
    learned = model(x)
    predict_as_stored(model, old)
    assert torch.allclose(pickle.loads(pickle.dumps(model))(x), then, atol=1e-5)
    settle(model, inputs=[x])
    assert torch.equal(model(x), learned)


def test_a_model_of_format_4_keeps_its_probabilities_and_its_rule():
    learn = open_model(STORED / "ordinal-model-4.safetensors", arch=net)
    then = json.loads((STORED / "expected/ordinal-model-4.json").read_text())
    for level, label, p in then:
        ours, _, our_p = learn.predict(np.full((8, 8), level, np.uint8))
        assert (ours, our_p.tolist()) == (label, pytest.approx(p, abs=1e-4))


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_finds_more_positives_for_as_few_false_alarms(seed):
    rng = np.random.default_rng(seed)
    ill = np.arange(40) < 15
    scores = (1 / (1 + np.exp(-rng.normal(size=40) - seed / 5 * (2 * ill - 1)))).round(2 + seed % 5)
    found = scores >= threshold_for(scores, ill, 0.8)
    others = [scores >= each for each in scores if (scores >= each)[ill].mean() >= 0.8]
    assert (found[~ill].sum(), -found[ill].sum()) == min((each[~ill].sum(), -each[ill].sum()) for each in others)


@pytest.mark.parametrize(
    "order",
    [
        "No_DR;Mild;Moderate;Severe;Proliferate_DR",
        "no DR;mild DR;moderate DR;severe DR;proliferative DR",
        "NonDemented;VeryMildDemented;MildDemented;ModerateDemented",
        "normal;doubtful;minimal;moderate;severe",
        "very low;low;medium;high",
        "stage I;stage II;stage IV;stage IX",
        "S;M;L;XL",
        "A;B;C;D",
        "-2;-1;0;1;10",
        "0;0.33;0.67;1",
        "0;1+;2+;3+",
        "under 18;18-39;40 to 64;65+",
        "<5;5;>5",
        "none;<1,000;1,000-5,000;>5,000",
        "0_none;1_mild;2_bad;10_worst",
        "0Normal;1Doubtful;2Mild",
        "normal;grade-1;grade-2;grade-10",
        "KL0;KL1;KL2",
        "G1;G2;G3",
        "T1a;T1b;T2",
        "3+3;3+4;4+3",
    ],
)
def test_grades_are_put_in_their_order(order):
    names = tuple(order.split(";"))
    assert grade_order(sorted(names)) == grade_order(names[::-1]) == names


@pytest.mark.parametrize("names", ["cat;dog;fox", "N;P;S", "1 year;2 weeks;6 months", "H1N1;H5N2;flu", "A;B;O"])
def test_an_order_is_never_the_alphabets(names):
    names = tuple(sorted(names.split(";")))
    with pytest.raises(ValueError, match="classes="):
        Grades(names).in_order()
    with pytest.raises(ValueError, match="classes="):
        Classes(names).check_metric("kappa")


@pytest.mark.parametrize(
    "pair",
    [
        *("False;True", "N;Y", "neg;pos", "-1;1", "0.0;1.0", "NORMAL;PNEUMONIA", "healthy;glaucoma", "control;AD"),
        *("nonfractured;fractured", "Non-COVID;COVID", "not_cancer;cancer", "No Finding;Effusion", "normal;abnormal"),
        *("Uninfected;Parasitized", "healthy;not healthy", "healthy;unhealthy", "good;defective", "low;high"),
        *("normal;benign", "benign;melanoma", "ok_front;def_front", "without_mask;with_mask", "notumor;tumor"),
    ],
)
def test_the_positive_class_is_the_evident_one(pair):
    negative, positive = pair.split(";")
    assert evident_positive([negative, positive]) == evident_positive([positive, negative]) == positive


@pytest.mark.parametrize("pair", ["cat;dog", "F;M", "3;8", "nose;ear", "gram_negative_rods;cocci", "no_1;no_2"])
def test_a_sensitivity_for_an_unknown_class_is_refused(pair):
    task = Classes(tuple(pair.split(";")))
    with pytest.raises(ValueError, match="positive="):
        task.at_sensitivity(np.eye(2), np.arange(2), 0.9)
    assert task.at_sensitivity(np.eye(2), np.arange(2), 0.9, task.names[0]).rule.positive == 0


def test_average_precision_is_that_of_the_positive_class():
    rng = np.random.default_rng(0)
    p, y = rng.dirichlet([1, 1], 50), (rng.random(50) < 0.8).astype(int)
    score = Classes(("cancer", "normal")).scores(p, y)["average_precision"]
    assert score == pytest.approx(average_precision_score(y == 0, p[:, 0]))


def test_a_stored_task_keeps_its_positive_class_but_gets_no_threshold_for_the_healthy():
    card = current_card({"format": 3, "task": {"name": "classes", "names": ["cancer", "normal"]}})
    task = task_from_json(card["task"])
    assert task.positive_index == 1
    with pytest.raises(ValueError, match="positive="):
        task.at_sensitivity(np.eye(2), np.arange(2), 0.9)


def test_labels_that_float32_would_merge_are_refused():
    images, _ = graded(40)
    with pytest.raises(ValueError, match="Subtract an offset"):
        image_dls((images, 3e8 + np.arange(40) / 4), task="regression")
