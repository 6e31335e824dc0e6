"""`head="committee"`: in anyone's learner, and with the network fine-tuned beneath it."""

from copy import deepcopy
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.data.block import CategoryBlock, MultiCategoryBlock, RegressionBlock
from fastai.learner import Learner, load_learner
from fastai.metrics import accuracy
from fastai.vision.learner import vision_learner
from helpers import (
    IMAGES,
    LABELS,
    assert_same_numbers,
    block_dls,
    changed,
    in_colour,
    killed_at_every_checkpoint,
    snapshot,
    tiny_net,
)
from released import STORED
from test_choose import TEST, TRAIN, chosen, probabilities
from torch import nn

from outheads import (
    CommitteeHead,
    KeepBest,
    compare,
    evaluate,
    get_head,
    head_learner,
    image_dls,
    open_model,
    set_head,
    to_onnx,
)
from outheads.study import decide
from outheads.training.tuning import LowRank

pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:.*seems pretrained")


def pretrained():
    torch.manual_seed(0)
    network = tiny_net(16)
    nn.init.normal_(network.stem[1].bias)
    return network


def learner(**options):
    return head_learner(image_dls(TRAIN, bs=16, flip=False, progress=False), pretrained(), "committee", **options)


def test_it_is_fitted_at_once_and_keeps_the_users_metrics():
    learn = learner(metrics=accuracy)
    assert isinstance(get_head(learn.model), CommitteeHead)
    assert learn.validate()[1] == pytest.approx(evaluate(learn).score("accuracy").value)
    assert (probabilities(learn, TEST[0]).argmax(1) == TEST[1]).mean() > 0.8


@pytest.mark.parametrize("block", ["classes", "labels", "number"])
def test_set_head_on_anyones_loaders(block):
    images, labels = IMAGES[LABELS < 3][:160], LABELS[LABELS < 3][:160]
    blocks = {
        "classes": (labels, CategoryBlock),
        "labels": ([["a", "b"][:n] or ["c"] for n in labels], MultiCategoryBlock),
        "number": (1000.0 + 10 * labels, RegressionBlock),
    }
    dls = block_dls(in_colour(images), *blocks[block])
    learn = set_head(Learner(dls, pretrained()), "committee", n_out=dls.c)
    name = {"classes": "accuracy", "labels": "auc", "number": "r2"}[block]
    start = learn.validate()[0]
    assert evaluate(learn).score(name).value > 0.7
    learn.fine_tune(1)
    assert learn.validate()[0] <= start + 1e-5


def test_set_head_on_a_vision_learner_and_back():
    learn = vision_learner(
        block_dls(in_colour(IMAGES[:120]).repeat(4, 1).repeat(4, 2), LABELS[:120] % 2, CategoryBlock),
        "test_resnet",
        pretrained=False,
    )
    set_head(learn, "committee", warm_start=True)
    assert len(learn.model.members) > 3
    set_head(learn, "plain").fit(1)
    assert get_head(learn.model).n_out == 2 and not hasattr(learn, "recalibrate")


def test_each_member_has_its_own_loss_and_the_updates_have_a_low_rank():
    learn, gaps = learner(), []

    def compare_with_a_loop(cb):
        if cb.training:
            members, y = cb.model(cb.x).unbind(1), cb.y.as_subclass(torch.Tensor)
            gaps.append(abs(cb.loss.item() - np.mean([F.cross_entropy(each, y).item() for each in members])))

    before = snapshot(learn.model)
    learn.remove_cbs([KeepBest]).unfreeze()
    learn.fit(2, 0.01, cbs=Callback(after_loss=compare_with_a_loop))
    assert max(gaps) < 1e-5
    stem, block = "networks.0.network.stem.0.weight", "networks.0.network.block.0.weight"
    assert set(changed(learn.model, before)) == {stem, block, "fc.weights", "fc.bias"}
    update = (learn.model.state_dict()[block] - before[block]).flatten(1)
    assert torch.linalg.matrix_rank(update, rtol=1e-3) <= 8 < min(update.shape)


@pytest.mark.parametrize("heads", [None, ["plain"]], ids=["committee", "plain"])
def test_the_chosen_learner_refuses_to_train_and_its_advice_works(heads):
    learn = chosen(TRAIN, test=TEST, arch=pretrained(), heads=heads).learner()
    before = snapshot(learn.model)
    with pytest.raises(ValueError, match="this learner's model as arch"):
        learn.fine_tune(1)
    assert not changed(learn.model, before)
    again = head_learner(image_dls(TRAIN, bs=16, flip=False, progress=False), learn.model, "committee")
    again.fine_tune(1)
    assert (probabilities(again, TEST[0]).argmax(1) == TEST[1]).mean() > 0.8


def test_a_fit_that_learns_nothing_changes_no_decision():
    learn = learner().remove_cbs([KeepBest])
    before = probabilities(learn, IMAGES).argmax(1)
    learn.fit(1, 0.0)
    assert np.array_equal(probabilities(learn, IMAGES).argmax(1), before)


def test_low_rank_steps_are_those_of_a_parametrised_layer():
    torch.manual_seed(0)
    start, x = torch.randn(5, 7), torch.randn(4, 7)
    weight, update = nn.Parameter(start.clone()), LowRank(start, rank=2)
    by_hand = deepcopy(update)
    optimizer = torch.optim.SGD([*update.parameters(), *by_hand.parameters()], 1e-3)
    for _ in range(3):
        F.linear(x, weight).square().sum().backward()
        update.take_gradient(weight)
        F.linear(x, start + by_hand.size * by_hand.up @ by_hand.down).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        update.merge_into(weight)
    torch.testing.assert_close(weight, start + by_hand.size * by_hand.up @ by_hand.down)
    assert not torch.allclose(weight, start)


def test_a_ruinous_fit_ends_at_its_start():
    learn = learner()
    before = probabilities(learn, TEST[0])
    learn.fit(2, 100.0)
    assert probabilities(learn, TEST[0]) == pytest.approx(before, abs=1e-6)
    learn.remove_cbs([KeepBest]).fit(1, 1e-9)
    assert probabilities(learn, TEST[0]) == pytest.approx(before, abs=0.2)  # but for the new calibration


def test_checkpoints_exports_and_interruptions_see_merged_weights():
    def interrupt(cb):
        raise KeyboardInterrupt

    learn = head_learner(image_dls(TRAIN, bs=16, progress=False), str(STORED / "vit"), "committee")
    with pytest.raises(KeyboardInterrupt):
        learn.save("start", with_opt=False)
        learn.fit(1, cbs=Callback(after_step=interrupt))
    learn.load("start", with_opt=False)
    learn.remove_cbs([KeepBest]).fine_tune(1, cbs=SaveModelCallback(every_epoch=True))
    p = probabilities(learn, TEST[0])
    assert probabilities(learn.load("model_0"), TEST[0]) == pytest.approx(p)
    learn.export("model.pkl")
    assert probabilities(load_learner("model.pkl"), TEST[0]) == pytest.approx(p)
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    assert session.run(None, {"image": TEST[0][0][..., None]})[0] == pytest.approx(p[0], abs=0.02)


@pytest.mark.report
@pytest.mark.parametrize("design", [{"test": TEST}, {"folds": 2}], ids=["split", "folds"])
def test_choose_fine_tunes_without_a_search_and_stores_what_it_scored(design):
    def the_leader(results, holder, arms, folds):
        return decide.leader(results, arms, folds)

    with patch.object(decide, "_challenged", the_leader):
        study = chosen(TRAIN, arch=pretrained(), fine_tune=True, metric="balanced_accuracy", out="study", **design)
        assert study.trials["frozen"].all() and "fine-tuned beneath" in study.verdict and "rank 8" in study.methods
        learn = study.learner()
    assert set(learn.dls.train_ds.ids).isdisjoint(learn.dls.valid_ds.ids) and len(learn.dls.valid_ds)
    opened = open_model("study/model.safetensors", arch=pretrained())
    assert probabilities(opened, TEST[0]) == pytest.approx(probabilities(learn, TEST[0]))
    if "test" in design:
        assert evaluate(opened, TEST).table["value"].tolist() == pytest.approx(
            study.evaluate().table["value"].tolist(), abs=1e-4
        )


def test_a_killed_fine_tuning_resumes():
    def call(**options):
        return compare(
            TRAIN,
            arch=pretrained(),
            heads=["committee"],
            seeds=1,
            trials=0,
            epochs=3,
            n_jobs=1,
            progress=False,
            **options,
        )

    assert_same_numbers(call(), killed_at_every_checkpoint(call))
