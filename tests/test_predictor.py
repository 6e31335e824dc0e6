"""fastai, a study, `outheads predict` and a model file all mean the same by a learner's prediction."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from helpers import IMAGES, LABELS, tiny_net
from PIL import Image
from torch.testing import assert_close

from outheads import head_learner, image_dls, open_model, set_head
from outheads.models.backbone import as_backbone
from outheads.training.precision import MixedForward
from outheads.training.predict import predict
from outheads.training.predictor import Predictor, predict_set, set_temperature
from outheads.training.saved import model_card
from outheads.utils.files import write_tensors

X, Y = IMAGES[LABELS < 3][:45], LABELS[LABELS < 3][:45]
MIRROR = "sgd:flip_test=True"
CASES = {
    "plain": (Y, {}),
    "mirror": (Y, {"recipe": MIRROR}),
    "ten crops": (Y, {"recipe": "cub200", "size": 7}),
    "ten crops before the mirror": (Y, {"recipe": "cub200:flip_test=True", "size": 7}),
    "mirrored labels": (np.array(["a|b", "a", "b|c"])[Y], {"recipe": MIRROR}),
    "mirrored numbers": (1000.5 + X.mean((1, 2)), {"recipe": f"{MIRROR},lr=0.01", "task": "regression"}),
}


def trained(case, **options):
    labels, reading = CASES[case]
    learn = head_learner(image_dls((X, labels), progress=False, **reading), tiny_net, "ensemble", **options)
    learn.fit(1)
    return learn


@pytest.mark.parametrize("case", CASES)
def test_every_way_to_predict_agrees(case):
    learn = trained(case)
    if CASES[case][0] is Y:
        set_temperature(learn, 0.5)
    files = [Path(f"{i}.png") for i in range(4)]
    for file, image in zip(files, X, strict=False):
        Image.fromarray(image).save(file)
    dl = learn.dls.test_dl(files)
    expected = learn.get_preds(dl=dl)[0].as_subclass(torch.Tensor)

    assert_close(predict_set(learn, dl.dataset)["test"], expected)
    table = predict(learn, files).filter(regex=r"^p\(|^value")
    np.testing.assert_allclose(table, expected, rtol=1e-5, atol=1e-5)
    write_tensors(Path("model"), learn.model.state_dict(), model_card(learn, as_backbone(tiny_net), "ensemble"))
    opened = open_model("model", arch=tiny_net)
    assert_close(opened.get_preds(dl=opened.dls.test_dl(files))[0].as_subclass(torch.Tensor), expected)


def test_a_mirrored_regression_is_in_the_labels_units():
    learn = trained("mirrored numbers")
    x, _ = learn.dls.valid.one_batch()
    task, network = learn.dls.train_ds.task, learn.model.eval()
    by_hand = (network(x) + network(x.flip(3))) / 2 * task.std + task.mean
    assert_close(Predictor.of(learn)(x)[0], by_hand)
    assert_close(learn.get_preds()[0].as_subclass(torch.Tensor), by_hand.as_subclass(torch.Tensor).cpu())


def test_a_fit_validates_on_the_centre_crop_and_keeps_its_model():
    class Sizes(Callback):
        run_train = False

        def after_pred(self):
            seen.append((self.x.shape[-1], self.model is learn.model, isinstance(self.model, torch.nn.Module)))

    seen, learn = [], trained("ten crops", cbs=MixedForward("bfloat16"))
    learn.fit(1, cbs=Sizes())
    learn.validate(cbs=Sizes())
    assert seen == [(7, True, True), (8, True, True)]


def test_the_mirror_follows_the_recipe_and_survives_a_new_head():
    learn = trained("mirror")
    assert Predictor.of(set_head(learn, "trained")).mirror
    again = head_learner(learn.dls, learn.model, recipe="finetune")
    assert not Predictor.of(set_temperature(again, 2.0)).mirror
