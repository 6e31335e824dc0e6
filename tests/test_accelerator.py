"""The public surface on a GPU: `pytest -m accelerator`, or with `--pretend cuda` or `mps`. The oracle is the CPU."""

import re
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.learner import load_learner
from fastai.torch_core import default_device, defaults
from fastai.vision.augment import aug_transforms
from helpers import (
    IMAGES,
    LABELS,
    assert_same_numbers,
    killed_at_every_checkpoint,
    quick,
    run_python,
    seeded_net,
    tiny_net,
)
from PIL import Image
from released import STORED
from torchvision.transforms import v2

import outheads as oh
from outheads.cli import main
from outheads.data.demo import write_shapes
from outheads.models.backbone import as_backbone
from outheads.models.swap import VARIANTS
from outheads.study.trainer import Trainee

pytestmark = pytest.mark.accelerator
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
SOURCE = IMAGES[:400], LABELS[:400]
PRECISIONS = ["float32", *(pytest.param(name, marks=pytest.mark.real_gpu) for name in ("bfloat16", "float16"))]
UNET = "unet:width=12,depth=1"


@contextmanager
def on_the_cpu():
    before, defaults.use_cuda = defaults.use_cuda, False
    try:
        yield
    finally:
        defaults.use_cuda = before


def digit_dls(**options):
    return oh.image_dls(SOURCE, per_class=20, recipe="sgd:flip=false,shift=0", progress=False, **options)


def trained(head="ensemble", epochs=8, **options):
    learn = oh.head_learner(digit_dls(), tiny_net(), head, **options)
    learn.fit(epochs)
    return learn


def accuracy(learn):
    p, y = learn.get_preds()
    return float((p.argmax(1) == y).float().mean())


def assert_close(ours, theirs, atol=0.01):
    np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), atol=atol)


@pytest.mark.parametrize("head", oh.HEADS)
def test_every_head_learns_and_predicts_as_on_the_cpu(head):
    learn = trained(head, epochs=15)
    x, _ = learn.dls.valid.one_batch()
    assert x.device == next(learn.model.parameters()).device == default_device()
    assert accuracy(learn) > 0.2
    with torch.no_grad():
        expected = deepcopy(learn.model).cpu().eval()(x.cpu())
        assert_close(learn.model.eval()(x).cpu(), expected, atol=0.05)
        assert_close(oh.fold(learn.model)(x).cpu(), expected, atol=0.05)


@pytest.mark.parametrize("head", ["trained", "sparse", "ensemble", "cosine"])
def test_fine_tuning_starts_warm(head):
    body = trained("trained").model
    learn = oh.head_learner(digit_dls(), body, head, pretrained=True, recipe="finetune")
    assert accuracy(learn) > 0.6
    learn.fine_tune(1, 1e-4)
    assert accuracy(oh.set_head(learn, "random")) > 0.6


def test_fastais_own_tools():
    learn = trained(cbs=MixUp()).to_fp16()
    learn.fit(1)
    learn.to_fp32().show_results()
    assert learn.tta(n=1)[0].shape == learn.get_preds()[0].shape
    assert_close(learn.predict(learn.dls.valid_ds.items[0])[2], learn.get_preds()[0][0])


def analyses(learn):
    neurons, votes, calibration = oh.Neurons(learn), oh.Votes(learn), oh.calibrate(learn)
    maps, report = oh.activation_maps(learn, IMAGES[0], 0), oh.class_report(learn)
    figures = [oh.plot_neurons(neurons), oh.plot_votes(votes), oh.plot_reliability(calibration), oh.plot_maps(maps)]
    assert all(figure.axes for figure in [*figures, oh.plot_class_report(report), oh.evaluate(learn).plot()])
    scores = oh.evaluate(learn).table["value"]
    return [neurons.instance_dependency(), votes.accuracy, calibration.temperature, maps.probabilities, scores]


def test_analyses_agree_with_the_cpus():
    learn = trained()
    found, pictures = analyses(learn), oh.maximize(learn, 0, steps=3, progress=False)
    with on_the_cpu():
        twin = oh.head_learner(digit_dls(), tiny_net(), "ensemble")
        twin.model.load_state_dict(learn.model.state_dict())
        for ours, theirs in zip(found, analyses(twin), strict=True):
            assert_close(ours, theirs, atol=0.05)
        assert_close(pictures, oh.maximize(twin, 0, steps=3, progress=False), atol=0.1)
        expected = oh.cost("small", size=16, steps=1)[["parameters", "flops"]]
    assert oh.cost("small", size=16, steps=1)[["parameters", "flops"]].equals(expected)


def test_widgets_respond():
    learn = trained()
    inspector, ablation = oh.ensemble_inspector(learn, steps=2), oh.ablation_explorer(learn)
    index, *_, button = inspector.children[0].children
    index.value = 1
    button.click()
    ablation.children[0].children[1].value = 3
    assert [panel.error.value for panel in (inspector, ablation, oh.head_explorer())] == [""] * 3
    assert inspector.children[-1].value and "%" in ablation.children[2].value


@pytest.mark.parametrize("head", ["trained", "ensemble"])
def test_masks(head):
    learn = oh.head_learner(oh.mask_dls(write_shapes("data"), bs=8), UNET, head, lr=0.02)
    learn.fit(10)
    assert oh.mask_report(learn)["dice"].mean() > 0.5 and oh.plot_masks(learn).axes
    file = min(Path("data/images").iterdir())
    learn.export("learner.pkl")
    assert (oh.segment(learn, file).mask == oh.segment(load_learner("learner.pkl"), file).mask).mean() > 0.99


@pytest.mark.real_gpu
def test_files_open_on_the_cpu_and_back():
    learn, study = trained(), quick(arch="small", out="study", seeds=1)
    learn.export("learner.pkl")
    model = min(Path("study/models").iterdir())
    expected = [each.predict(IMAGES[0])[2] for each in (learn, oh.open_model(model))]
    code = f"""
import os; os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
import torch, outheads as oh
from fastai.vision.all import default_device, load_learner
from outheads.data.demo import digits
default_device(False)
learners = load_learner("learner.pkl"), oh.open_model({str(model)!r})
torch.save([each.predict(digits()[0][0])[2].tolist() for each in learners], "cpu.pt")
learners[0].export("again.pkl")
"""
    run_python(code)
    assert_close(torch.load("cpu.pt"), np.stack(expected))
    assert_close(load_learner("again.pkl", cpu=False).predict(IMAGES[0])[2], expected[0])
    assert accuracy(study.learner("trained")) >= 0.1


def test_a_study_moves_between_devices_midway():
    def alternating(**options):
        turns.append(len(turns) % 2)
        if turns[-1]:
            return quick(**options)
        with on_the_cpu():
            return quick(**options)

    turns, options = [], {"seeds": 1, "precision": "float32", "recipe": "sgd:lr=0.01"}
    moved = killed_at_every_checkpoint(alternating, **options)
    assert_close(moved.runs["log_loss"], quick(**options).runs["log_loss"], atol=0.02)


@pytest.mark.report
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tuned_study_of_every_head(precision):
    heads = [*oh.HEADS, *VARIANTS, "fastai"]
    study = quick(arch="small", size=32, heads=heads, seeds=1, trials=2, epochs=2, precision=precision, out="study")
    assert set(study.runs["status"]) == {"ok"}, study.runs[["head", "error"]].to_string()
    assert Path("study/report.html").exists() and oh.Study.open("study").runs["accuracy"].notna().all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_study_scores_as_on_the_cpu(precision):
    options = {"epochs": 20, "recipe": "sgd:flip=false,shift=0"}
    ours = quick(precision=precision, **options).runs["log_loss"]
    with on_the_cpu():
        assert_close(ours, quick(precision="float32", **options).runs["log_loss"], atol=0.1)


@pytest.mark.parametrize("task", ["grades", "multilabel", "regression"])
def test_other_tasks(task):
    labels = {"grades": LABELS // 3, "regression": LABELS + 0.5, "multilabel": [f"{k % 2}|x{k % 3}" for k in LABELS]}
    source = IMAGES[:200], np.array(labels[task][:200]).astype(str)
    study = quick(source, task=task, per_class=None, seeds=1)
    assert set(study.runs["status"]) == {"ok"} and np.isfinite(oh.evaluate(study.learner()).table["value"]).all()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "adam"}, {"recipe": "sgd:average=0.9"}, {"recipe": "finetune", "pretrained": True}],
    ids=str,
)
def test_resuming_is_exact(precision, options):
    options = options | {"heads": ["dropout"], "baseline": "ensemble", "seeds": 1, "precision": precision}
    whole = quick(**options)
    assert set(whole.runs["status"]) == {"ok"}
    assert_same_numbers(killed_at_every_checkpoint(quick, **options), whole)


def test_a_study_of_masks_resumes():
    def study(**options):
        settings = {"arch": UNET, "heads": ["ensemble"], "epochs": 3, "seeds": 1, "trials": 0, "size": 16}
        return oh.compare("data", masks="data", n_jobs=1, progress=False, **settings, **options)

    write_shapes("data")
    assert_same_numbers(killed_at_every_checkpoint(study), study())


@pytest.mark.report
@pytest.mark.parametrize("precision", PRECISIONS)
def test_choose_scores_as_on_the_cpu(precision):
    body = deepcopy(trained("trained").model).cpu()
    options = {"arch": body, "folds": 2, "flip": False, "n_jobs": 1, "progress": False}
    study = oh.choose(SOURCE, fine_tune=True, precision=precision, out="study", **options)
    assert set(study.runs["status"]) == {"ok"}, study.runs[["head", "error"]].to_string()
    assert study.learner().predict(IMAGES[0])[0] == "0"
    with on_the_cpu():
        assert_close(study.score[0], oh.choose(SOURCE, fine_tune=False, **options).score[0], atol=0.05)


def test_the_readmes_calls_from_a_folder_to_onnx():
    """On a transformer, with the metric that gives every arm a rule, and then all that follows a score."""
    arch, rows = STORED / "vit", np.flatnonzero(LABELS < 3)[:75]
    for i in rows:
        Path("photos", str(LABELS[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[i]).save(f"photos/{LABELS[i]}/{i}.png")
    oh.head_learner(oh.image_dls("photos", bs=16), arch, head="ensemble").fine_tune(1)
    study = oh.choose("photos", arch=arch, metric="kappa", folds=2, out="study", progress=False)
    with on_the_cpu():
        twin = oh.choose("photos", arch=arch, metric="kappa", folds=2, progress=False)
    assert_close(study.predictions.filter(like="p("), twin.predictions.filter(like="p("), atol=0.05)

    learn = oh.open_model("study/model.safetensors")
    learn.provenance.familiar.to(default_device())  # as `load_learner(cpu=False)` leaves it
    others = np.flatnonzero(LABELS < 3)[75:150]
    assert oh.evaluate(learn, (IMAGES[others], LABELS[others])).score("accuracy").value > 0.4 and len(
        study.learning_curve()
    )
    assert_close(oh.predict(learn, "photos").filter(like="p("), oh.predict(study.learner(), "photos").filter(like="p("))
    explorer = oh.model_explorer(learn)
    explorer.children[0].children[1].value = f"photos/0/{rows[0]}.png"
    assert "<img" in explorer.children[-1].value
    assert [each.error.value for each in (explorer, oh.study_explorer(study), oh.label_review(study))] == [""] * 3
    pytest.importorskip("onnxruntime")
    assert main(["onnx", "study", "model.onnx", "--unfamiliar"]) == 0


@pytest.mark.parametrize("side", [6, 7])
def test_cells_that_do_not_divide_the_map(side):
    model = oh.swap_head(tiny_net(), "dense:cells=4", example=(x := torch.rand(2, 3, 2 * side + 1, 2 * side + 1)))
    expected = model.train()(x).detach()
    assert_close(model.to(default_device())(x.to(default_device())).detach().cpu(), expected)


@pytest.mark.parametrize("strong", [True, False], ids=["strong", "own pipeline"])
def test_other_ways_to_train_resume(strong):
    options = {"seeds": 1, "class_weights": "balanced", "augment": [*aug_transforms(), v2.RandomErasing()]}
    if strong:
        options = {"seeds": 1, "arch": "compact", "heads": ["dense"], "recipe": "strong"}
    assert_same_numbers(killed_at_every_checkpoint(quick, **options), quick(**options))


def test_onnx_predicts_as_the_learner_does():
    runtime, learn = pytest.importorskip("onnxruntime"), trained()
    oh.to_onnx(learn, "model.onnx")
    session = runtime.InferenceSession("model.onnx")
    image = np.dstack([IMAGES[0]] * 3)
    assert_close(session.run(None, {session.get_inputs()[0].name: image})[0].ravel(), learn.predict(image)[2], 0.02)


def test_ten_crops_and_random_scales():
    study = quick(recipe="cub200", size=16, epochs=1, seeds=1)
    assert set(study.runs["status"]) == {"ok"} and len(study.learner().get_preds()[0])


@pytest.mark.real_gpu
def test_several_fits_at_once_give_the_numbers_of_one():
    options = {"heads": ["dropout"], "arch": "small"}
    assert_same_numbers(quick(n_jobs=2, **options), quick(**options))


class WhereAmI(Callback):
    def before_fit(self):
        Path(f"{self.dls.device.type}.device").touch()


@pytest.mark.real_gpu
def test_workers_keep_off_a_gpu_that_was_turned_off():
    with on_the_cpu():
        quick(n_jobs=2, seeds=1, cbs=WhereAmI())
    assert [path.stem for path in Path().glob("*.device")] == ["cpu"]
    quick(n_jobs=2, seeds=1, cbs=WhereAmI())
    assert Path(f"{default_device().type}.device").exists()


def test_the_command_line_and_a_sweep():
    write_shapes("data")
    assert main(["train", "data", "--masks", "data", "--arch", UNET, "--epochs", "1", "--bs", "4"]) == 0
    assert main(["predict", "model.safetensors", "data/images", "--out", "masks"]) == 0
    options = {"arch": tiny_net, "epochs": 1, "seeds": 1, "n_jobs": 1, "progress": False}
    assert set(oh.sweep(SOURCE, over={"lr": [0.01, 0.1]}, heads=["trained"], **options).runs["status"]) == {"ok"}


@pytest.mark.parametrize("recipe", ["sgd", "sgd:zoom=0.2,flip_vertical=true"])
def test_batches_on_the_device_are_the_cpus(recipe):
    loader = oh.image_dls(SOURCE, recipe=recipe, progress=False).train
    ours = [(x.cpu(), y.cpu()) for _ in range(2) for x, y in loader]
    with on_the_cpu():
        loader = oh.image_dls(SOURCE, recipe=recipe, progress=False).train
        torch.testing.assert_close(ours, [*loader, *loader], atol=1e-4, rtol=0, check_device=False)


@needs_cuda
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("head", ["trained", "ensemble"])
def test_no_step_waits_for_the_gpu(precision, head):
    sets = [dl.dataset for dl in digit_dls(size=16).loaders]
    learn = Trainee(as_backbone("small"), head).learner(sets, oh.Recipe(precision=precision, zoom=0.1), 0)
    with learn.no_bar(), learn.no_logging():
        usual = learn.one_batch

        def strictly(i, batch):
            if not (learn.training and i):
                return usual(i, batch)
            torch.cuda.set_sync_debug_mode("error")
            try:
                usual(i, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        learn.one_batch = strictly
        learn.fit(2)
    assert learn.train_iter == 12


@needs_cuda
def test_a_lack_of_memory_names_its_cure():
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(default_device()).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    options = {"arch": "resnet18", "heads": ["trained"], "per_class": 13, "size": 224, "seeds": 1, "epochs": 1}
    try:
        advised = re.search(r"bs=(\d+)", quick(bs=128, precision="float32", **options).runs["error"][0])[1]
        assert quick(bs=int(advised), precision="float32", **options).runs["status"][0] == "ok"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")
def test_choose_for_masks(monkeypatch):
    monkeypatch.setattr("outheads.training.pixels.SHORT_STEPS", 12)
    monkeypatch.setattr("outheads.training.pixels.LONG_STEPS", 15)
    write_shapes("data", patients=6, slices=2)
    write_shapes("new", patients=3, slices=1, seed=1)
    study = oh.choose("data", masks="data", test="new", arch=seeded_net, progress=False)
    assert oh.evaluate(study.learner(), "new").score("dice").value == pytest.approx(study.score.value, abs=0.01)


@pytest.mark.filterwarnings("ignore:.*does not seem to be pretrained")
def test_choose_for_volumes():
    labels = np.arange(40) % 2
    volumes = np.random.default_rng(0).integers(100, size=(40, 5, 20, 20), dtype=np.uint8)
    volumes[labels == 1, 2, 8:12, 8:12] = 255
    source, test = (volumes[:30], labels[:30]), (volumes[30:], labels[30:])
    study = oh.choose(source, test=test, slices=5, arch=seeded_net, progress=False)
    assert oh.predict(study.learner(), list(test[0]))["predicted"].tolist() == study.predictions["predicted"].tolist()
