"""Swapping heads in the paper's networks, the odd families and users' own modules."""

from copy import deepcopy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import changed, snapshot, tiny_net
from torch import nn
from torch.testing import assert_close

from outheads import EnsembleLoss, OneToOneHead, get_head, head_learner, swap_head
from outheads.models.backbone import create_model
from outheads.models.nets import low_res_stem


def millions(model):
    return round(sum(p.numel() for p in model.parameters() if p.requires_grad) / 1e6, 1)


def test_the_papers_parameter_counts():
    vgg, resnet = swap_head("vgg16", "trained", 200), swap_head("resnet50", "trained", 200)
    assert (millions(vgg), millions(resnet)) == (135.1, 23.9)
    assert (millions(swap_head(vgg, "ensemble")), millions(swap_head(resnet, "random_block"))) == (14.7, 8.5)
    x = torch.rand(2, 3, 64, 64)
    assert_close(vgg(x), vgg.features(x).mean((2, 3))[:, :400].view(2, 2, 200))


@pytest.mark.parametrize("arch", ["densenet169", "timm/densenet121"])
def test_densenet_gets_its_adapter_for_selecting_heads_only(arch):
    model, x = create_model(arch).eval(), torch.rand(2, 3, 64, 64)
    stock, maps = deepcopy(model), model.features(x).relu()
    conv, norm = [m for m in swap_head(model, "1to1", 10).modules() if isinstance(m, nn.Conv2d | nn.BatchNorm2d)][-2:]
    assert conv.weight.shape == (maps.shape[1], maps.shape[1], 1, 1)
    assert_close(model(x), norm(conv(maps)).relu().mean((2, 3))[:, :10])
    model.train()(x).sum().backward()
    assert millions(swap_head(model, "trained", 1000)) == millions(stock)


def test_the_widening_adapter_goes_before_pooling():
    model, x = swap_head(tiny_net(), "ensemble:n_heads=6"), torch.rand(4, 3, 8, 8)
    conv, norm, _ = model.pool.adapter
    assert_close(model(x), norm(conv(model[1](model[0](x)))).relu().mean((2, 3)).view(4, 6, 10))
    assert swap_head(tiny_net(), "1to1", 50)(x).shape == (4, 50)


@pytest.mark.parametrize("arch", ["resnet18", "timm/resnet18", "timm/resnet18d", "densenet121"])
def test_low_resolution_stems(arch):
    model, sides = low_res_stem(create_model(arch)), []
    first = model.features.denseblock1 if "dense" in arch else model.layer1
    first.register_forward_pre_hook(lambda _, x: sides.append(x[0].shape[-1]))
    model.eval()(torch.rand(1, 3, 32, 32))
    assert sides == [32]


def test_head_learner_picks_the_stem_for_models_it_builds(dls):
    assert head_learner(dls, "resnet18", pretrained=False).model.conv1.kernel_size == (3, 3)
    assert head_learner(dls, torchvision.models.resnet18()).model.conv1.kernel_size == (7, 7)


def small_vit():
    return torchvision.models.VisionTransformer(32, 16, num_layers=1, num_heads=2, hidden_dim=32, mlp_dim=32)


ODD = {
    "zero head": small_vit,
    "dropout": "efficientnet_b0",
    "hidden layer": "mobilenet_v3_small",
    "functional pool": "shufflenet_v2_x0_5",
    "auxiliary": lambda: torchvision.models.googlenet(init_weights=False),
    "auxiliary 2": lambda: torchvision.models.inception_v3(init_weights=False),
    "convolution": "squeezenet1_1",
    "convolution 2": "dla46_c",
    "functional dropout": lambda: timm.create_model("mobilenetv3_small_050", drop_rate=0.5),
    "channels last": lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(1, 1), num_heads=(3, 6)),
    "distilled": lambda: timm.create_model("deit_tiny_distilled_patch16_224", depth=1),
    "no classifier": lambda: timm.create_model("resnet10t", num_classes=0),
    "distilled 2": "levit_128s",
}


@pytest.mark.parametrize("name", ODD)
def test_odd_families(name):
    model = create_model(ODD[name])
    side = {"zero head": 32, "auxiliary 2": 96}.get(name, 224 if name.startswith(("distilled", "channels")) else 64)
    x, y = torch.randn(2, 3, side, side), torch.tensor([0, 4])
    for spec, loss in [("random", F.cross_entropy), ("ensemble", EnsembleLoss(F.cross_entropy))]:
        swap_head(model, spec, 5).train().zero_grad()
        loss(out := model(x), y).backward()
        assert out.shape == ((2, get_head(model).n_heads, 5) if spec == "ensemble" else (2, 5))
        assert [name for name, p in model.named_parameters() if p.grad is None] == []
        assert next(model.parameters()).grad.any()
        assert model.eval()(x).shape == (2, 5)


@pytest.mark.parametrize("name", ["dropout", "hidden layer", "convolution", "functional dropout"])
def test_dropout_never_drops_logits(name):
    model = swap_head(ODD[name], "1to1", 100)
    for m in model.modules():
        m.training = type(m).__name__ != "StochasticDepth"
    x = torch.randn(2, 3, 64, 64)
    assert torch.equal(model(x), model(x))


class Reordered(nn.Module):
    """Its output layer is neither the last defined nor the last called."""

    def __init__(self, finish=lambda out, extra: out):
        super().__init__()
        self.out, self.hidden, self.extra = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 12)
        self.finish = finish

    def forward(self, x):
        hidden = self.hidden(x).relu()
        return self.finish(self.out(hidden), self.extra(hidden))


def test_the_output_layer_is_found_by_following_the_data():
    model = Reordered()
    assert get_head(model) is model.out
    assert isinstance(swap_head(model, "1to1", 3).out, OneToOneHead)


@torch.no_grad()
def test_a_frozen_model_can_be_swapped_without_gradients():
    assert isinstance(swap_head(Reordered().requires_grad_(False), "1to1", 3).out, OneToOneHead)


def test_an_ambiguous_layer_can_be_named():
    model = Reordered(lambda out, extra: (out, extra))
    with pytest.raises(ValueError, match="Name it with layer="):
        swap_head(model, "ensemble", 3)
    assert swap_head(model, "ensemble", 3, layer="out")(torch.rand(2, 12))[0].shape == (2, 4, 3)


@pytest.mark.parametrize(
    ("build", "spec", "message"),
    [
        (lambda: Reordered(lambda out, extra: out + extra), "random", "several layers feed its output"),
        (lambda: Reordered(lambda out, _: out.log_softmax(1)), "ensemble", "mix up an ensemble's heads"),
        (lambda: nn.Sequential(tiny_net(), nn.BatchNorm1d(10)), "random", "other trained weights come after"),
        (lambda: nn.Sequential(nn.Conv2d(3, 5, 3)), "random", "cannot be replaced by a head"),
        (lambda: nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(45, 5)), "random", "no example="),
        (lambda: swap_head(tiny_net(), "ensemble:n_heads=9"), "sparse:q=3", "0 <= q < 1"),
        (ODD["auxiliary"], "random_block", "pass block="),
    ],
)
def test_a_refused_model_is_left_untouched(build, spec, message):
    model = build()
    before, text, modules = snapshot(model), repr(model), list(model.modules())
    with pytest.raises(ValueError, match=message):
        swap_head(model, spec, 5)
    assert not changed(model, before) and repr(model) == text and list(model.modules()) == modules
    assert all(m.training and not m._forward_hooks for m in modules)


def test_a_swap_changes_nothing_but_the_head():
    model = tiny_net().double().eval()
    before = snapshot(model[1])
    swap_head(model, lambda n_in, n_out: nn.Sequential(nn.Dropout(), nn.Linear(n_in, n_out)), 3)
    assert isinstance(get_head(model), nn.Sequential) and not any(m.training for m in model.modules())
    assert swap_head(model, "sparse")(torch.rand(2, 3, 8, 8).double()).shape == (2, 3)
    assert not changed(model[1], before)


def test_swapping_again_restores_dropout_and_mentions_a_changed_body():
    model = swap_head(swap_head("mobilenet_v3_small", "1to1", 10), "trained")
    assert model.classifier[2].p == 0.2
    model = swap_head("small", "three_blocks", 10)
    assert get_head(swap_head(model, "three_blocks")).n_in == 256
    with pytest.warns(UserWarning, match="stays as 'three_blocks' left it"):
        swap_head(model, "trained")
