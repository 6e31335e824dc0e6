"""The recipes' preprocessing, in training, prediction and export, kept in memory or streamed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from fastai.vision.core import imagenet_stats
from helpers import assert_same_numbers, killed_at_every_checkpoint, quick, tiny_net
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import functional as TF

from outheads import RECIPES, head_learner, image_dls, open_model
from outheads.study.api import train_model
from outheads.training.predict import predict


@pytest.fixture
def photos():
    """Smooth images of mixed shapes, one of them 16-bit."""
    rng = np.random.default_rng(0)
    for i in range(24):
        Path("photos", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        small = (
            rng.integers(256, size=(5, 5, 3), dtype=np.uint8) if i else rng.integers(4096, size=(5, 5), dtype=np.uint16)
        )
        Image.fromarray(small).resize(rng.integers(20, 90, 2).tolist()).save(f"photos/{'ab'[i % 2]}/{i}.png")
    return Path("photos")


@pytest.mark.parametrize("recipe", ["sgd", "cub200", "aptos"])
def test_streamed_batches_equal_kept_ones(photos, recipe, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    kept, streamed = (image_dls(photos, size=28, bs=4, recipe=recipe, memory=memory) for memory in (1, 0))
    assert all(map(callable, streamed.train_ds.rows)) and not any(map(callable, kept.train_ds.rows))
    for ours, theirs in zip(kept.loaders, streamed.loaders, strict=True):
        assert_close(list(ours), list(theirs), rtol=0, atol=0)


def test_a_streamed_and_resumed_study_equals_a_kept_one(photos):
    options = {"size": 14, "recipe": "cub200:zoom=0.1,bs=4", "per_class": None, "seeds": 1, "epochs": 2}
    kept = quick(photos, out="study", **options)
    assert_same_numbers(kept, killed_at_every_checkpoint(quick, source=photos, memory=0, **options))
    assert_same_numbers(kept, quick(photos, memory=0, out="study", **options))
    with pytest.raises(ValueError, match="ten_crop was True"):
        quick(photos, out="study", **options | {"recipe": options["recipe"] + ",ten_crop=False"})


def test_ten_crop_testing_equals_torchvisions(photos):
    learn = head_learner(image_dls(photos, size=28, recipe="cub200_finetune"), tiny_net(), "trained")
    learn.fit(2)
    image = TF.resize(TF.pil_to_tensor(Image.open(path := photos / "b/1.png")), [32, 32])
    crops = torch.stack(TF.ten_crop(TF.normalize(image / 255, *imagenet_stats), 28))
    expected = learn.model.eval()(crops).softmax(1).mean(0).detach()
    learn.export()
    for each in (learn, load_learner("export.pkl")):
        assert_close(each.predict(path)[2].as_subclass(torch.Tensor), expected)
    assert learn.tta(n=1)[0].shape == (4, 2)
    learn.show_results()


@pytest.mark.parametrize("recipe", ["cub200", "aptos", "stl10:stats=imagenet"])
def test_a_model_file_prepares_images_as_its_training_did(photos, recipe):
    *_, valid = train_model(photos, "model.safetensors", head="ensemble", size=14, recipe=recipe, epochs=2)
    ds = image_dls(photos, size=14, recipe=recipe).valid_ds
    p = predict(open_model("model.safetensors"), ds.ids)[["p(a)", "p(b)"]].to_numpy()
    assert -np.log(p[range(len(p)), ds.labels]).mean() == pytest.approx(valid["log_loss"], abs=1e-3)
    assert open_model("model.safetensors").dls.valid_ds.reader.squash == ds.reader.squash


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains(photos, recipe):
    learn = head_learner(image_dls(photos, size=16, recipe=recipe), tiny_net(), "random")
    learn.fit(1)
    assert learn.lr == RECIPES[recipe].lr and np.isfinite(learn.recorder.values[0]).all()


def test_flips_can_be_turned_off():
    corner = np.zeros((40, 9, 9), np.uint8)
    corner[:, :3, :3] = np.arange(100, 140)[:, None, None]

    def bright_corners(**kwargs):
        x, _ = image_dls((corner, np.arange(40) % 2), size=9, recipe="aptos", **kwargs).one_batch()
        return len(set(x[:, 0, 1::6, 1::6].flatten(1).argmax(1).tolist()))

    assert (bright_corners(), bright_corners(flip=False)) == (4, 1)


def test_the_default_recipe_follows_the_size_and_is_announced(photos, capsys):
    for size in (32, 128):
        image_dls(photos, size=size)
    small, large = capsys.readouterr().out.splitlines()
    assert small.endswith("Recipe: shifts of up to 12%, mirroring.") and "zoom of ±15%" in large
