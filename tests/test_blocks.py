"""Fixed, scaled and dropped blocks in both libraries' ResNets and DenseNets."""

from copy import deepcopy

import pytest
import timm
import torch
import torchvision
from helpers import tiny_net
from torch import nn
from torch.testing import assert_close

from outheads import drop_block, fix_block, get_head, scale_block, scale_network, swap_head
from outheads.models.backbone import create_model

FAMILIES = {
    "small": ("small", "layer3"),
    "resnet": ("resnet18", "layer4"),
    "timm resnet": ("timm/resnet18", "layer4"),
    "densenet": (lambda: torchvision.models.DenseNet(8, (2, 2, 2, 2), 16), "features.denseblock4"),
    "timm densenet": (lambda: timm.models.DenseNet(8, (2, 2, 2, 2)), "features.denseblock4"),
}
every_family = pytest.mark.parametrize(("arch", "last"), FAMILIES.values(), ids=FAMILIES)
X = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@every_family
def test_a_fixed_block_computes_the_same_and_has_nothing_to_train(arch, last):
    stock = create_model(arch)
    model = fix_block(deepcopy(stock))
    for m in stock.get_submodule(last).modules():
        if isinstance(m, nn.BatchNorm2d):
            nn.init.ones_(m.weight)  # timm's zeros would silence a fixed branch
    for training in (True, False):
        assert_close(model.train(training)(X), stock.train(training)(X))
    trained = [name for name, _ in stock.named_parameters() if not name.startswith(last)]
    assert [name for name, _ in model.named_parameters()] == trained
    assert not list(nn.SyncBatchNorm.convert_sync_batchnorm(model).get_submodule(last).parameters())


def scaled_by_hooks(model, prefix, alpha):
    """The oracle: a hook on every ReLU under `prefix`, and for torchvision's DenseNet on its features."""
    for name, m in model.named_modules():
        wanted = name.startswith((prefix, "features.norm5")) and isinstance(m, nn.ReLU)
        if wanted or (name == "features" and isinstance(model, torchvision.models.DenseNet)):
            m.register_forward_hook(lambda _, __, out: alpha * out)
    return model


@every_family
def test_scaling_follows_every_relu_and_does_not_cancel(arch, last):
    stock = create_model(arch)
    for scale, prefix in [(scale_block, last), (scale_network, "")]:
        model = scale(scale(deepcopy(stock), alpha=0.9), alpha=0.25)  # the second call replaces the first
        assert_close(model(X), scaled_by_hooks(deepcopy(stock), prefix, 0.25)(X))
        assert not torch.allclose(model(X), stock(X), atol=0.01)


@every_family
@pytest.mark.parametrize("spec", [None, "sparse:q=0.5"])
def test_dropping_a_block_leaves_a_model_that_trains(arch, last, spec):
    model = create_model(arch) if spec is None else swap_head(arch, spec)
    kind = type(get_head(model))
    drop_block(model)(X).sum().backward()
    assert model(X).shape == (4, 1000) and type(get_head(model)) is kind
    assert all(
        p.grad is not None and not name.startswith((last, "features.transition3"))
        for name, p in model.named_parameters()
    )


@pytest.mark.parametrize("spec", ["random_block", "scaled_block", "scaled_network", "three_blocks"])
def test_other_models_name_their_block(spec):
    with pytest.raises(ValueError, match="pass block="):
        swap_head(tiny_net(), spec)
    model = swap_head(tiny_net(), f"{spec}:block=block", 3)
    assert model(X).shape == (4, 3)
    assert bool(list(model.block.parameters())) == spec.startswith("scaled")


def test_a_checkpoint_with_another_scale_is_refused():
    saved = swap_head("small", "scaled_block:alpha=0.5").state_dict()
    with pytest.raises(RuntimeError, match="'alpha': 0.5"):
        swap_head("small", "scaled_block").load_state_dict(saved)
