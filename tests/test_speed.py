"""What makes a study quick changes its numbers only by rounding: precision and loss scaling."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.training import GradientClip
from fastai.torch_core import defaults
from helpers import IMAGES, LABELS, assert_same_numbers, killed_at_every_checkpoint, quick, tiny_net

from outheads import Recipe, Study, image_dls
from outheads.data.loaders import make_loaders
from outheads.models.backbone import as_backbone
from outheads.study.trainer import Trainee
from outheads.training.precision import native_precision, resolve_precision

pytestmark = pytest.mark.filterwarnings("ignore:This cpu device is not known")
SOURCE = IMAGES[:200], LABELS[:200]


def digit_dls(**options):
    return image_dls(SOURCE, per_class=10, progress=False, **options)


def learner(head="trained", cbs=(), **recipe):
    sets = [dl.dataset for dl in digit_dls().loaders]
    return Trainee(as_backbone(tiny_net), head, cbs=cbs).learner(sets, Recipe(**recipe), 0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("head", ["trained", "ensemble", "dense", "cosine"])
def test_the_body_is_in_16_bits_and_the_head_and_loss_in_32(precision, head):
    class Loss(Callback):
        def after_loss(self):
            made["loss"] = self.loss.dtype, torch.is_autocast_enabled("cpu")

    learn, made = learner(head, (Loss(),), precision=precision), {}
    learn.model.stem.register_forward_hook(lambda _, inputs, out: made.update(body=out.dtype))
    learn.model.fc.register_forward_hook(lambda _, inputs, out: made.update(head=out.dtype))
    learn.fit(1)
    assert made == {"body": getattr(torch, precision), "head": torch.float32, "loss": (torch.float32, False)}


def test_scaled_steps_are_those_of_torchs_own_recipe():
    learn, twin = (learner(cbs=(GradientClip(0.5),), precision="float16") for _ in range(2))
    model = deepcopy(learn.model)
    learn.fit(1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for x, y in twin.dls.train:
        with torch.autocast("cpu", torch.float16):
            features = model[:-1](x.as_subclass(torch.Tensor))
        scaler.scale(F.cross_entropy(model.fc(features.float()), y.as_subclass(torch.Tensor))).backward()
        scaler.unscale_(opt)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    torch.testing.assert_close(list(learn.model.parameters()), list(model.parameters()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_resuming_is_exact_in_16_bits(precision):
    options = {"heads": ["dropout"], "baseline": "dropout", "seeds": 1}
    whole = quick(precision=precision, **options)
    assert_same_numbers(killed_at_every_checkpoint(quick, precision=precision, **options), whole)
    ours, full = whole.runs["log_loss"][0], quick(**options).runs["log_loss"][0]
    assert ours != full and ours == pytest.approx(full, abs=0.02)


def stored_precision():
    return Study.open("study").results.manifest.settings.training.precision


def test_a_study_keeps_its_precision(monkeypatch):
    options = {"heads": ["trained"], "epochs": 1, "out": "study"}
    monkeypatch.delenv("OUTHEADS_PRECISION", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    quick(seeds=1, **options)
    assert stored_precision() == "float32"
    monkeypatch.setenv("OUTHEADS_PRECISION", "bfloat16")
    assert len(quick(seeds=2, **options).runs) == 2 and stored_precision() == "float32"
    with pytest.raises(ValueError, match="precision was 'float32' and is now 'bfloat16'"):
        quick(precision="bfloat16", **options)


def test_a_study_from_before_precision_was_stored_has_float32():
    study = Study.open(Path(__file__).with_name("stored") / "study-1")
    assert study.results.manifest.settings.training.precision == "float32"


@pytest.mark.parametrize(("capability", "precision"), [((6, 0), "float32"), ((7, 5), "float16"), ((8, 9), "bfloat16")])
def test_each_generation_of_gpu_gets_what_it_has(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.delenv("OUTHEADS_PRECISION", raising=False)
    assert native_precision(torch.device("cuda")) == resolve_precision(precision, torch.device("cuda")) == precision
    assert resolve_precision("auto", torch.device("cuda")) == ("bfloat16" if precision == "bfloat16" else "float32")


@pytest.fixture
def elsewhere(monkeypatch):
    """The default device is torch's `meta`, which refuses to mix with the CPU, and has no values to wait for."""
    for module in ("fastai.torch_core", "outheads.utils.devices"):
        monkeypatch.setattr(f"{module}.default_device", lambda: torch.device("meta"))
    monkeypatch.setattr(defaults, "use_cuda", None)


def test_an_empty_set_gets_a_loader_on_another_device(request):
    train, valid = (dl.dataset for dl in digit_dls().loaders)
    request.getfixturevalue("elsewhere")
    assert make_loaders([train, valid.new_empty()], Recipe()).one_batch()[0].is_meta


def test_batches_are_made_on_another_device_without_waiting_for_it(request):
    sets = [dl.dataset for dl in digit_dls().loaders]
    request.getfixturevalue("elsewhere")
    batches = list(make_loaders(sets, Recipe(zoom=0.1, jitter=0.1)).train)
    assert [(x.is_meta, y.is_meta, len(x)) for x, y in batches] == [(True, True, 32)] * 3
