"""The analyses against Captum, scikit-learn and plain loops."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captum.attr import LayerFeatureAblation, LayerGradientXActivation
from fastai.learner import load_learner
from fastai.vision.data import CategoryBlock, MultiCategoryBlock
from fastai.vision.learner import vision_learner
from helpers import IMAGES, LABELS, block_dls, changed, quick, snapshot, tiny_net
from sklearn import metrics
from torch import nn
from torchvision.models import resnet18

from outheads import (
    HEADS,
    Neurons,
    Study,
    Votes,
    activation_maps,
    calibrate,
    class_report,
    cost,
    get_head,
    head_learner,
    image_dls,
    maximize,
    swap_head,
)
from outheads.analysis.maps import standardising
from outheads.training.predictor import temperature_of

RGB = IMAGES[..., None].repeat(3, axis=3)


@cache
def trained(head):
    torch.manual_seed(0)
    dls = image_dls((IMAGES[:700], LABELS[:700]), recipe="digits:shift=0", progress=False)
    learn = head_learner(dls, tiny_net(), head, pretrained=False)
    with learn.no_bar(), learn.no_logging():
        learn.fit(15)
    return learn


def untrained(head, n=24):
    model = tiny_net() if head is None else swap_head(tiny_net(), head)
    return model.eval(), 5 * torch.randn(n, 3, 8, 8), torch.randint(10, (n,))


@pytest.mark.parametrize("head", [None, *(head for head in HEADS if head != "peak")])
def test_importance_and_ablation_match_captum(head):
    model, x, y = untrained(head)
    neurons, predicted = Neurons(model, zip(x.split(7), y.split(7), strict=True)), model(x).argmax(1)

    def probabilities(x):
        return model(x).softmax(1)

    captum = LayerGradientXActivation(probabilities, model.flatten)
    importance = captum.attribute(x, target=predicted).detach()
    torch.testing.assert_close(neurons.importance(), importance, atol=1e-5, rtol=1e-4)
    by_class = torch.stack([captum.attribute(x, target=k).detach() for k in range(10)])
    torch.testing.assert_close(neurons.importance("3"), by_class[3], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(neurons.class_importance, by_class.sum(1), atol=1e-5, rtol=1e-4)
    drops = LayerFeatureAblation(probabilities, model.flatten).attribute(x, target=predicted)
    expected = drops.gather(1, importance.argmax(1, keepdim=True)).mean().item()
    assert neurons.instance_dependency() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("union", [False, True])
@pytest.mark.parametrize("head", ["trained", "cosine"])
@pytest.mark.parametrize("seed", range(3))
def test_curves_match_a_loop_over_classes(head, union, seed):
    torch.manual_seed(seed)
    layer, a = HEADS[head](30, 4).eval(), torch.randn(200, 30)
    y = layer(a).argmax(1)
    neurons = Neurons.from_features(layer, a, y)
    for m in (1, 3, 6):
        tops = neurons.class_importance.topk(m).indices
        for curve, only in [(neurons.dependency, False), (neurons.expressivity, True)]:
            logits = []
            for k in range(4):
                top = torch.zeros(30, dtype=torch.bool).index_fill(0, tops.flatten() if union else tops[k], True)
                logits.append(layer(a * (top if only else ~top))[:, k])
            expected = (torch.stack(logits, 1).argmax(1) == y).double().mean().item()
            assert curve([m], union=union)["accuracy"][0] == pytest.approx(expected)


ANALYSES = {
    "neurons": lambda learn: Neurons(learn, split="train").dependency(),
    "class_report": class_report,
    "votes": Votes,
    "calibrate": calibrate,
    "maps": lambda learn: activation_maps(learn, IMAGES[0]),
    "maximize": lambda learn: maximize(learn, 1, steps=2, progress=False),
    "cost": lambda learn: cost(learn.model, ["random"], size=8, steps=1),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_the_model_is_left_as_it_was_found(dls, name):
    learn = head_learner(dls, tiny_net(), "ensemble", pretrained=False)
    learn.model.train().stem.eval()
    before, modes = snapshot(learn.model), [m.training for m in learn.model.modules()]
    ANALYSES[name](learn)
    assert changed(learn.model, before) == []
    assert [m.training for m in learn.model.modules()] == modes
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in learn.model.modules())
    assert all(p.grad is None and p.requires_grad for p in learn.model.parameters())


def test_a_1to1_heads_dependency_is_near_its_confidence():
    learn = trained("1to1")
    confidence = learn.get_preds()[0].amax(1).mean().item()
    assert confidence > 0.7
    assert confidence - 0.1 < Neurons(learn).instance_dependency() < confidence


@pytest.mark.parametrize(("head", "n_heads"), [("1to1", 1), ("ensemble", 4)])
def test_selecting_heads_need_h_neurons_and_do_with_one(head, n_heads):
    neurons = Neurons(trained(head))
    whole, without = neurons.dependency([0, n_heads])["accuracy"]
    assert whole > 0.9
    assert without == pytest.approx(0.1, abs=0.02)
    assert neurons.expressivity([1])["accuracy"][0] > whole - 0.06


def test_class_report_matches_scikit_learn():
    learn = trained("1to1")
    p, y = learn.get_preds()
    precision, recall, _, count = metrics.precision_recall_fscore_support(y, p.argmax(1))
    report = class_report(learn)
    np.testing.assert_allclose(report[["precision", "recall", "count"]].T, [precision, recall, count])
    assert report["weight"].tolist() == [1] * 10


def test_a_stock_vision_learner_is_analysed():
    dls = block_dls(RGB[:80], LABELS[:80], CategoryBlock)
    learn = vision_learner(dls, resnet18, pretrained=False)
    p, y = learn.get_preds()
    assert Neurons(learn).dependency([0])["accuracy"][0] == pytest.approx((p.argmax(1) == y).float().mean().item())
    np.testing.assert_allclose(class_report(learn)["weight"], get_head(learn.model).weight.detach().sum(1), atol=1e-5)
    assert maximize(learn, "3", steps=2, progress=False).shape == (1, 3, 8, 8)


@pytest.mark.parametrize("head", ["1to1", "ensemble"])
def test_maximize_goes_beyond_every_real_image(head):
    learn = trained(head)
    mean, std = standardising(learn)
    pictures = maximize(learn, 3, progress=False)
    assert pictures.shape == (4 if head == "ensemble" else 1, 3, 8, 8)
    with torch.no_grad():
        encode = learn.model.eval()[:-1]
        ours = encode((pictures - mean) / std)[:, 3::10].diagonal()
        real = torch.cat([encode(x.as_subclass(torch.Tensor))[y == 3] for x, y in learn.dls.valid])[:, 3::10]
    real = real[:, : len(ours)]
    assert (ours > real.amax(0)).all()


def test_a_map_is_the_class_activation_map():
    model, x, _ = untrained(None)
    with torch.no_grad():
        cam = torch.einsum("n,bnhw->bhw", model.fc.weight[2], model[:2](x[:1]))
    expected = F.interpolate(cam[None], (8, 8), mode="bilinear")[0]
    torch.testing.assert_close(activation_maps(model, x[0], 2).maps, expected)


def test_votes_match_a_loop_over_heads():
    learn = trained("ensemble")
    with torch.no_grad():
        a = torch.cat([learn.model.eval()[:-1](x.as_subclass(torch.Tensor)) for x, _ in learn.dls.valid])
    votes, said = Votes(learn), [a[:, 10 * h : 10 * h + 10].argmax(1) for h in range(4)]
    np.testing.assert_allclose(votes.accuracy, [metrics.accuracy_score(votes.labels, each) for each in said])
    np.testing.assert_allclose(votes.agreement, [[metrics.accuracy_score(i, j) for i in said] for j in said])


def test_a_temperature_survives_export_and_not_more_training(dls, tmp_path):
    learn = head_learner(dls, tiny_net(), "scaled", pretrained=False)
    learn.fit(3)
    before, calibration = learn.predict(IMAGES[0])[2], calibrate(learn)
    calibration.apply(learn).export(tmp_path / "learner.pkl")
    after = load_learner(tmp_path / "learner.pkl").predict(IMAGES[0])[2]
    torch.testing.assert_close(after, (before.log() / calibration.temperature).softmax(0))
    assert calibration.table["log_loss"].idxmin() == "after"
    learn.lr_find(num_it=20, suggest_funcs=None, show_plot=False)
    assert temperature_of(learn) == calibration.temperature
    with pytest.warns(UserWarning, match="undoes the calibration"):
        learn.fit(1)
    assert temperature_of(learn) == 1


def test_cost_counts_the_papers_parameters():
    table = cost("resnet50", ["trained", "random_block"], n_out=200, size=32, bs=2, steps=1)
    assert (table["parameters"] / 1e6).round(1).tolist() == [23.9, 8.5]
    assert table["step_flops"].idxmin() == table["memory_mb"].idxmin() == "random_block"


@pytest.mark.report
def test_a_study_has_the_neuron_measures_of_its_models(tmp_path):
    live = quick(seeds=1, out=tmp_path / "study")
    study, neurons = Study.open(tmp_path / "study"), Neurons(live.learner("ensemble"))
    assert study.table["dependency"].iloc[1] == pytest.approx(neurons.instance_dependency(), abs=1e-5)
    curve = study.neurons.query("head != 'trained'")
    np.testing.assert_allclose(curve["expressivity"], neurons.expressivity()["accuracy"])
    assert "top neurons removed" in (tmp_path / "study" / "report.html").read_text()


def test_what_cannot_be_analysed_is_refused(dls):
    model, x, y = untrained("trained")
    with pytest.raises(TypeError, match="needs batches"):
        Neurons(model)
    with pytest.raises(ValueError, match="batches is empty"):
        Neurons(model, [])
    with pytest.raises(ValueError, match="has 10 outputs"):
        Neurons(model, [(x, y + 10)])
    with pytest.raises(ValueError, match="not its last layer's logits"):
        Neurons(nn.Sequential(model, nn.Sigmoid()), [(x, y)])
    with pytest.raises(ValueError, match="one ensemble head"):
        Votes(model, [(x, y)])
    with pytest.raises(ValueError, match="no test data"):
        Neurons(head_learner(dls, model), split="test")
    several = block_dls(RGB[:40], [[k % 2, 2] for k in LABELS[:40]], MultiCategoryBlock)
    with pytest.raises(ValueError, match="single-label"):
        class_report(head_learner(several, tiny_net(), "trained"))


def test_a_failed_analysis_leaves_the_augmentation_on(dls):
    with pytest.raises(ValueError, match="typo") as kept:  # a notebook keeps the traceback too
        Neurons(head_learner(dls, tiny_net()), split="train", layer="typo")
    assert kept.tb is not None
    assert dls.train_ds.split_idx == 0


def test_the_users_own_loader_is_standardised_as_the_learners_is(dls):
    (model := tiny_net()).pretrained_cfg = {"mean": [0.9] * 3, "std": [0.1] * 3}
    learn = head_learner(dls, model, "trained", pretrained=True)
    torch.testing.assert_close(Neurons(learn, dls.valid).importance(), Neurons(learn).importance(), atol=1e-4, rtol=0)


def test_a_step_costs_three_predictions_with_depthwise_convolutions_too():
    [row] = cost("mobilenet_v2", "trained", size=32, bs=2, steps=1).itertuples()
    assert row.step_flops / row.flops == pytest.approx(3, abs=0.1)
