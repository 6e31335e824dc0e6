"""With every head, fastai works as it does with a stock one."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.training import BnFreeze
from fastai.data.block import CategoryBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.transforms import Normalize
from fastai.interpret import ClassificationInterpretation
from fastai.layers import Flatten
from fastai.learner import Learner
from fastai.metrics import accuracy, accuracy_multi
from fastai.optimizer import Adam
from fastai.vision.learner import vision_learner
from helpers import block_dls, changed, run_python, snapshot, tiny_net
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.testing import assert_close
from torchvision.models import resnet18

from outheads import HEADS, EnsembleLossCallback, RandomHead, fix_block, get_head, head_learner, image_dls, swap_head
from outheads.data.demo import digits

IMAGES, LABELS = digits()
RGB = IMAGES[..., None].repeat(3, axis=3)
FIXED = ["random", "sparse", "etf", "random_block"]


@pytest.mark.parametrize(
    ("name", "loaders"), [*((name, "ours") for name in HEADS), ("ensemble", "fastai"), ("sparse", "fastai")]
)
def test_the_learners_tools(dls, name, loaders):
    if loaders == "fastai":
        dls = block_dls(RGB[:100], LABELS[:100], CategoryBlock)
    learn = head_learner(dls, tiny_net(), name, metrics=accuracy)
    learn.fit(2)
    score = learn.recorder.values[-1][-1]

    x, y = (torch.cat(part).as_subclass(torch.Tensor) for part in zip(*learn.dls.valid, strict=True))
    logits = learn.model.eval()(x).detach()
    probabilities, targets, item_losses = (t.as_subclass(torch.Tensor) for t in learn.get_preds(with_loss=True))
    assert_close((probabilities, targets), (logits.softmax(1), y))
    assert_close(item_losses, F.cross_entropy(logits, y, reduction="none"))
    assert score == pytest.approx((logits.argmax(1) == y).float().mean().item())

    label, index, p = learn.predict(learn.dls.valid_ds[0][0])
    assert_close(p.as_subclass(torch.Tensor), probabilities[0])
    assert label == str(learn.dls.vocab[index])

    augmented, plain = learn.tta(n=2, beta=None)[0]
    assert_close(plain.as_subclass(torch.Tensor), probabilities)
    assert torch.allclose(augmented, plain) == (loaders == "fastai")

    interp = ClassificationInterpretation.from_learner(learn)
    rule = getattr(get_head(learn.model), "rule", None) if loaders == "ours" else None
    decided = rule(probabilities) if rule else logits.argmax(1)
    assert (interp.confusion_matrix() == confusion_matrix(y, decided, labels=range(10))).all()
    interp.plot_top_losses(2)
    assert f"{item_losses.max():.2f}" in plt.gcf().axes[0].get_title()
    learn.show_results(max_n=2)
    assert sum(len(ax.images) for ax in plt.gcf().axes) == 2

    assert f"Total params: {sum(p.numel() for p in learn.model.parameters()):,}" in learn.summary()
    before = snapshot(learn.model)
    assert learn.lr_find(num_it=30, start_lr=1e-4, end_lr=1, stop_div=False, show_plot=False).valley > 0
    assert not changed(learn.model, before)


def fixed_part(model, spec):
    tensors = dict(get_head(model).state_dict())
    if spec == "random_block":
        tensors |= {k: v for k, v in model.layer3.state_dict().items() if k.endswith(("weight", "bias"))}
    return {name: value.clone() for name, value in tensors.items()}


@pytest.mark.parametrize("recipe", ["sgd", "finetune"])
@pytest.mark.parametrize("spec", FIXED)
def test_fixed_weights_never_move(dls, spec, recipe):
    learn = head_learner(dls, "small", spec, recipe=recipe, wd=0.1, cbs=BnFreeze())
    fixed, body = fixed_part(learn.model, spec), snapshot(learn.model.layer1)
    learn.fit(1, 0.01)
    learn.freeze()
    learn.fit_one_cycle(1, slice(0.01))
    learn.unfreeze()
    learn.fine_tune(1)
    assert_close(fixed_part(learn.model, spec), fixed, atol=0, rtol=0)
    assert "0.conv1.weight" in changed(learn.model.layer1, body)

    learn.save("trained")
    other = head_learner(dls, "small", spec, recipe=recipe).load("trained")
    assert torch.equal(other.get_preds()[0], learn.get_preds()[0])
    other.fine_tune(1)
    assert_close(fixed_part(other.model, spec), fixed, atol=0, rtol=0)


def test_a_fixed_custom_head_survives_vision_learner(dls):
    head = RandomHead(512, 10)
    before = snapshot(head)
    learn = vision_learner(
        dls, resnet18, pretrained=False, custom_head=nn.Sequential(nn.AdaptiveAvgPool2d(1), Flatten(), head)
    )
    learn.fine_tune(1)
    assert not changed(head, before)


@pytest.mark.slow
def test_export_and_load_learner_in_a_new_process(dls, tmp_path):
    specs, expected = [*HEADS, "random_block", "scaled_block"], []
    for i, spec in enumerate(specs):
        learn = head_learner(dls, "small" if "block" in spec else tiny_net(), spec, warm_start=i % 2 == 1)
        learn.fit(1, 1e-5)
        learn.export(f"{i}.pkl")
        expected.append((learn.model.state_dict(), learn.predict(IMAGES[0])[2].tolist()))
    assert dls.train_ds.images[0].numpy().tobytes() not in (tmp_path / "0.pkl").read_bytes(), "images were exported"
    np.save("image.npy", IMAGES[0])
    run_python(f"""
import numpy as np, torch
from fastai.learner import load_learner
learners = [load_learner(f"{{i}}.pkl") for i in range({len(specs)})]
torch.save([(each.model.state_dict(), each.predict(np.load("image.npy"))[2].tolist()) for each in learners], "out.pt")
""")
    assert_close(torch.load("out.pt"), expected, atol=0, rtol=0)


def test_loading_into_another_head_is_refused(dls):
    head_learner(dls, tiny_net(), "ensemble:alpha=2").save("two", with_opt=False)
    with pytest.raises(RuntimeError, match="'alpha': 2.0"):
        head_learner(dls, tiny_net(), "ensemble").load("two")


@pytest.fixture(scope="module")
def colours():
    """Noisy images whose labels are the colour channels that are lit; some have none."""
    rng = np.random.default_rng(0)
    lit = rng.random((96, 3)) < 0.5
    images = (rng.integers(100, size=(96, 8, 8, 3)) + 100 * lit[:, None, None]).astype(np.uint8)
    return images, lit


def multi_label_dls(colours):
    images, lit = colours
    return block_dls(images, [[c for c, on in zip("rgb", row, strict=True) if on] for row in lit], MultiCategoryBlock)


@pytest.mark.parametrize("name", [name for name, head in HEADS.items() if not head.single_label])
def test_multi_label_data_is_learned(colours, name):
    learn = head_learner(multi_label_dls(colours), tiny_net(), name, metrics=accuracy_multi, recipe="adam")
    learn.fit(8, 0.03)
    assert learn.recorder.values[-1][-1] > 0.95  # saying yes to every label scores about 0.5


@pytest.mark.parametrize("name", ["1to1", "ensemble"])
def test_negative_regression_targets_are_learned(colours, name):
    images, lit = colours
    learn = head_learner(
        block_dls(images, [float(v) - 2 for v in lit[:, 0]], RegressionBlock), tiny_net(), name, recipe="adam"
    )
    learn.fit(20, 0.05)
    assert learn.recorder.values[-1][1] < 0.1  # the targets' variance is 0.25


def test_heads_that_cannot_fit_multi_label_data_say_so(colours):
    dls = multi_label_dls(colours)
    with pytest.raises(ValueError, match="cannot fit multi-label"):
        head_learner(dls, tiny_net(), "etf")
    with pytest.raises(ValueError, match="signed=True"):
        Learner(dls, swap_head(tiny_net(), "ensemble", 3), cbs=EnsembleLossCallback()).fit(1)


def test_foreign_loaders_are_standardised_as_in_fastai():
    dls = block_dls(RGB[:100], LABELS[:100], CategoryBlock)
    assert head_learner(dls, "small").dls is dls
    x = torch.cat([x for x, _ in dls.train])
    assert abs(float(x.mean())) < 0.05 and abs(float(x.std()) - 1) < 0.05
    own = block_dls(RGB[:100], LABELS[:100], CategoryBlock, batch_tfms=Normalize.from_stats([0.5] * 3, [2.0] * 3))
    assert head_learner(own, tiny_net, pretrained=True).dls.after_batch.normalize.std.unique().item() == 2


def test_a_pretrained_learner_reads_the_original_loaders_right(dls):
    before = dls.valid.one_batch()[0]
    network = tiny_net()
    network.pretrained_cfg = {"mean": [0.5] * 3, "std": [0.1] * 3}
    learn = head_learner(dls, network, pretrained=True, recipe="finetune")
    assert torch.equal(dls.valid.one_batch()[0], before) and not torch.allclose(learn.dls.valid.one_batch()[0], before)
    assert_close(learn.get_preds(dl=dls.test_dl(dls.valid.items))[0], learn.get_preds()[0], atol=1e-3, rtol=0)


def test_mistakes_with_a_learner_are_pointed_out(dls):
    learn = head_learner(dls, tiny_net(), "trained")
    learn.fit(1)
    with pytest.raises(TypeError, match="use set_head"):
        swap_head(learn, "scaled")
    swap_head(learn.model, "scaled")
    with pytest.warns(UserWarning, match="will not train"):
        learn.fit(1)
    with pytest.raises(ValueError, match="Pass n_out=10"):
        head_learner(dls, tiny_net(), n_out=5)
    with pytest.raises(ValueError, match="decay every weight"):
        head_learner(dls, tiny_net(), wd_bn_bias=False)


def test_a_block_fixed_after_a_fit_is_out_of_the_old_optimisers_reach(dls):
    learn = Learner(dls, tiny_net())
    learn.fit(1)
    before = fix_block(learn.model, block="block").block[0].weight.clone()
    learn.fit(1)
    assert torch.equal(learn.model.block[0].weight, before)


def test_too_few_images_for_a_batch_are_refused():
    with pytest.raises(ValueError, match="Lower bs"):
        head_learner(block_dls(RGB[:40], LABELS[:40] % 2, CategoryBlock, bs=64), "small")


def test_the_users_optimiser_does_not_get_the_sgd_rate():
    dls = block_dls(RGB[:100], LABELS[:100], CategoryBlock)
    assert head_learner(dls, tiny_net(), opt_func=Adam).lr == 1e-3
    assert head_learner(dls, tiny_net(), "ensemble").lr == 0.1


def test_only_an_unasked_plain_head_gets_the_gentler_settings():
    def settings(dls, *head, **kwargs):
        learn = head_learner(dls, tiny_net(), *head, **kwargs)
        seen = []
        record = Callback(
            before_step=lambda _: seen.extend((g["lr"], g["weight_decay"]) for g in learn.opt.opt.param_groups)
        )
        learn.fit(1, cbs=record)
        return seen[0]

    ours, theirs = image_dls((IMAGES[:100], LABELS[:100])), block_dls(RGB[:100], LABELS[:100], CategoryBlock)
    assert settings(ours) == settings(theirs, "trained") == (0.02, 0.005)
    assert settings(ours, "random") == settings(ours, recipe="sgd") == (0.1, 0.0001)
    assert settings(image_dls((IMAGES[:100], LABELS[:100]), recipe="digits")) == (0.1, 0.0001)
    assert settings(ours, lr=0.03) == (0.03, 0.005)
