"""The dense and peak heads, on each family of networks and through fastai."""

from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.learner import Learner, load_learner
from fastai.losses import FocalLossFlat
from fastai.vision.learner import create_head
from helpers import IMAGES, tiny_net
from torch import nn
from torch.testing import assert_close
from torchvision.models import DenseNet, VisionTransformer

from outheads import Votes, activation_maps, calibrate, fold, get_head, head_learner, set_head, swap_head
from outheads.models.spread import place_logits

X = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
VIT = {"img_size": 64, "embed_dim": 12, "depth": 1, "num_heads": 2}


def transformers_model(kind):
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
    model = getattr(library, kind)
    return model(model.config_class(intermediate_size=12, **sizes))


# Each network, its places, and whether all that follows its pooling is linear.
NETWORKS = {
    "compact": (lambda: "compact", 256, True),
    "small": (lambda: "small", 16, True),
    "densenet": (lambda: DenseNet(4, (1, 1), 8), 64, True),
    "squeezenet": (lambda: "squeezenet1_1", 9, True),
    "torchvision vit": (lambda: VisionTransformer(64, 16, 1, 2, 12, 12), 16, True),
    "registers": (lambda: timm.create_model("vit_tiny_patch16_224", reg_tokens=3, **VIT), 16, True),
    "distilled": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", **VIT), 16, True),
    "swin": (lambda: timm.models.SwinTransformer(64, embed_dim=8, depths=(1, 1), num_heads=(1, 1)), 64, True),
    "convnext": (lambda: timm.models.ConvNeXt(depths=(1,) * 4, dims=(8,) * 4), 4, False),
    "concatenated pools": (lambda: nn.Sequential(tiny_net()[:2], create_head(40, 5)), 31 * 31, False),
}
FROM_TRANSFORMERS = ["ViTForImageClassification", "Dinov2ForImageClassification", "Dinov2WithRegistersModel"]


def check_network(network, places, linear):
    model = swap_head(network, "dense", 5, example=X)
    assert model.train()(X).shape == (2, places, 5)
    logits = model.eval()(X)
    if linear:
        assert_close(place_logits(model, X).mean(1), logits, atol=1e-5, rtol=1e-4)
    folded = fold(model)
    assert_close(folded(X), logits, atol=1e-5, rtol=1e-4)
    assert not any(m._forward_hooks for m in folded.modules())
    assert_close(deepcopy(model)(X), logits)
    assert swap_head(model, "trained").train()(X).shape == (2, 5)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_votes_by_place_and_folds(name):
    build, places, linear = NETWORKS[name]
    check_network(build(), places, linear)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_peak_head_pools_its_places_and_folds(name):
    build, places, _ = NETWORKS[name]
    model = swap_head(build(), "peak", 5, example=X)
    assert model.train()(X).shape == (2, 5)
    logits, votes = model.eval()(X), place_logits(model, X)
    assert votes.shape == (2, places, 5)
    assert_close(votes.double().exp().mean(1).log().float(), logits, atol=1e-5, rtol=1e-4)
    assert_close(fold(model)(X), logits, atol=1e-5, rtol=1e-4)
    assert swap_head(model, "trained").eval()(X).shape == (2, 5)


def test_a_peak_head_starts_warm_trains_and_survives_export(dls):
    body = head_learner(dls, tiny_net(), "dense", lr=0.03)
    body.fit(4)
    learn = set_head(body, "peak", warm_start=True)
    warm = learn.validate()[0]
    assert warm < 0.8 * set_head(Learner(dls, deepcopy(learn.model)), "peak", warm_start=False).validate()[0]
    learn.fit(1, 1e-4)
    predicted, labels = learn.get_preds()
    assert Votes(learn).images["correct"].tolist() == (predicted.argmax(1) == labels).tolist()
    assert calibrate(learn).table["log_loss"].iloc[0] == pytest.approx(learn.validate()[0], abs=1e-4)
    learn.export("peak.pkl")
    assert_close(load_learner(learn.path / "peak.pkl").predict(IMAGES[0])[2], learn.predict(IMAGES[0])[2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", FROM_TRANSFORMERS)
def test_a_network_from_transformers_does_too(kind):
    check_network(transformers_model(kind), 16, True)


@pytest.mark.parametrize("cells", [None, 2])
def test_the_votes_are_a_convolution_over_the_map(cells):
    model = swap_head(tiny_net(), f"dense:cells={cells}", 5).eval()
    feature_map = model.block(model.stem(X))
    if cells:
        feature_map = F.adaptive_avg_pool2d(feature_map, cells)
    by_hand = F.conv2d(feature_map, model.fc.weight[..., None, None], model.fc.bias)
    assert_close(place_logits(model, X), by_hand.flatten(2).mT)


def test_a_transformer_votes_with_its_patch_tokens_alone():
    stock = timm.create_model("vit_tiny_patch16_224", reg_tokens=3, **VIT).eval()
    model = swap_head(deepcopy(stock), "dense", 5, example=X)
    assert_close(place_logits(model, X), F.linear(stock.forward_features(X)[:, 4:], *model.head.parameters()))


@pytest.mark.parametrize(
    "network",
    [
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 5)),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.Flatten(), nn.Linear(64, 5)),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 32, 32), nn.Conv2d(4, 4, 3, 2, 1), nn.Flatten(), nn.Linear(4, 5)),
    ],
)
def test_a_network_without_a_pooled_map_is_refused_and_left_alone(network):
    model = network()
    before = model(X)
    with pytest.raises(ValueError, match="feature map of several positions"):
        swap_head(model, "dense", example=X)
    assert torch.equal(model(X), before)


class CheckLoss(Callback):
    run_valid = False
    checked = 0

    def __init__(self, plain):
        self.plain = plain

    def after_pred(self):
        self.votes = self.pred.detach()

    def after_loss(self):
        def loss(targets):
            return torch.stack([self.plain(vote, targets) for vote in self.votes.unbind(1)]).mean(0)

        mixup = getattr(self.learn, "mix_up", None)
        expected = torch.lerp(loss(*mixup.yb1), loss(self.y), mixup.lam) if mixup else loss(self.y)
        assert self.loss.item() == pytest.approx(expected.mean().item(), abs=1e-5)
        assert self.pred.ndim == 2
        self.checked += 1


@pytest.mark.parametrize("mixup", [False, True])
def test_the_loss_is_the_mean_over_places(dls, mixup):
    check = CheckLoss(FocalLossFlat(reduction="none"))
    head_learner(dls, tiny_net(), "dense", loss_func=FocalLossFlat(), cbs=[check, *[MixUp()] * mixup]).fit(1)
    assert check.checked == len(dls.train)


def test_without_the_callback_training_fails(dls):
    with pytest.raises(ValueError, match="batch_size"):
        Learner(dls, swap_head(tiny_net(), "dense")).fit(1)


def test_votes_and_maps_show_the_places_and_survive_export(dls):
    learn = set_head(Learner(dls, tiny_net(), lr=0.03), "dense")
    learn.fit(3)
    votes = Votes(learn)
    assert_close(votes.logits.mean(1).softmax(1), learn.get_preds()[0].as_subclass(torch.Tensor))
    x = dls.valid.one_batch()[0][:1].as_subclass(torch.Tensor)
    by_hand = get_head(learn.model)(learn.model.eval().block(learn.model.stem(x)))
    by_hand = F.interpolate(by_hand - by_hand.mean(1, keepdim=True), x.shape[2:], mode="bilinear")
    assert_close(activation_maps(learn.model, x[0], 3).maps, by_hand[:, 3].detach().cpu())
    learn.export("dense.pkl")
    assert_close(load_learner(learn.path / "dense.pkl").predict(IMAGES[0])[2], learn.predict(IMAGES[0])[2])
