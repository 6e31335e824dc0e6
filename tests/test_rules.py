"""The adjusted, ordinal and expected heads, in fastai and in studies."""

import numpy as np
import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.learner import load_learner
from helpers import quick, tiny_net
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score
from torch import nn

from outheads import fold, get_head, head_learner, image_dls, make_head, settle


def graded(n, shares=(0.55, 0.25, 0.15, 0.05), seed=0):
    """Images whose brightness is a noisy sign of their grade."""
    rng = np.random.default_rng(seed)
    grades = rng.choice(len(shares), n, p=shares)
    levels = 90 + 20 * grades + 20 * rng.standard_normal(n)
    return (levels[:, None, None] + 8 * rng.standard_normal((n, 8, 8))).clip(0, 255).astype(np.uint8), grades


def fitted(head, **options):
    torch.manual_seed(0)
    dls = image_dls(graded(500), recipe="sgd:shift=0,lr=0.03", bs=50)
    learn = head_learner(dls, tiny_net(8, 4), head, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(3)
    return learn


def decisions(learn, images):
    with learn.no_bar():
        return learn.get_preds(dl=learn.dls.test_dl(list(images)))[0].argmax(1).numpy()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["ordinal", "expected"])
def test_cuts_give_the_training_shares_and_keep_the_order_of_the_scores(name, seed):
    torch.manual_seed(seed)
    n_grades = 2 + seed
    head, x, labels = make_head(name, 6, n_grades), torch.randn(500, 6), torch.randint(n_grades, (500,))
    settle(nn.Sequential(head), labels, [x])
    given = head.eval()(x).argmax(1)
    assert (given.bincount() - labels.bincount()).abs().max() <= 1
    assert (given[head.score(head.learned(x))[:, 0].argsort()].diff() >= 0).all()


def test_adjusted_is_the_plain_head_with_probabilities_divided_by_shares():
    plain, adjusted = fitted("trained"), fitted("adjusted")
    images, grades = graded(600, seed=1)
    with plain.no_bar():
        p = plain.get_preds(dl=plain.dls.test_dl(list(images)))[0].numpy()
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
    assert isinstance(fold(learn.model).fc, nn.Linear)
    assert torch.allclose(fold(learn.model)(x), learn.model.eval()(x), atol=1e-4)


def test_predicting_leaves_the_cuts_alone_and_validation_labels_have_no_part_in_them():
    learn = fitted("expected")
    cuts = get_head(learn.model).cuts.clone()
    decisions(learn, graded(50, shares=(0, 0, 0, 1))[0])
    learn.dls.valid_ds.labels = torch.zeros(len(learn.dls.valid_ds), dtype=torch.long)
    learn.rule.settle()
    assert torch.equal(get_head(learn.model).cuts, cuts)


def test_class_weights_are_not_corrected_for_twice():
    counts = image_dls(graded(500)).train_ds.labels.bincount()
    learn = fitted("adjusted", loss_func=nn.CrossEntropyLoss(weight=100 / counts))
    assert get_head(learn.model).lift.abs().max() < 1e-4


def test_a_head_that_was_trained_without_its_rule_says_so():
    head = make_head("adjusted", 3, 2)
    head(torch.randn(4, 3)).sum().backward()
    with pytest.warns(UserWarning, match="no rule yet"):
        head.eval()


def test_a_study_shows_the_plain_head_with_the_same_rule_beside_ordinal():
    study = quick(graded(300), heads=["ordinal"], per_class=None, metric="kappa", epochs=1, seeds=1)
    assert study.table["head"].tolist() == ["trained", "ordinal", "expected"]
    assert get_head(study.learner("ordinal").model).settled
