"""to_onnx: the file, run on raw pixels, against `learn.predict`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, MultiCategoryBlock, RegressionBlock
from fastai.data.transforms import Normalize
from fastai.learner import Learner, load_learner
from fastai.vision.augment import CropPad, RandomCrop, RandomResizedCrop, RatioResize, Resize, aug_transforms
from fastai.vision.core import PILImage, PILImageBW
from fastai.vision.data import ImageBlock
from fastai.vision.learner import vision_learner
from fasttransform import Pipeline
from helpers import quick, tiny_net
from PIL import Image
from torch import nn

from outheads import HEADS, head_learner, image_dls, swap_head
from outheads.cli import main
from outheads.data.reader import Reader
from outheads.heads.decisions import ByThreshold
from outheads.models.backbone import as_backbone
from outheads.training.framing import GraphImage, by_item_transforms, by_reader, runner
from outheads.training.onnx import to_onnx
from outheads.training.predict import predict
from outheads.training.predictor import keep_threshold, set_temperature

RNG = np.random.default_rng(1)
SIZES = [(16, 16), (5, 40), (33, 20), (18, 18), (301, 207), (1, 1), (16, 57), (250, 11)]
NOISE = [RNG.integers(256, size=(*size, 3), dtype=np.uint8) for size in SIZES]
PHOTOS = [
    np.array(Image.fromarray(RNG.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(RNG.integers(20, 70, 2)))
    for _ in range(24)
]
FILES = [f"{i}.png" for i in range(24)]
GRADES = np.argsort(np.argsort([photo.mean() for photo in PHOTOS])) // 8


@pytest.mark.parametrize(
    "reader",
    [
        Reader((16, 16)),
        Reader((12, 20)),
        Reader((12, 20), squash=True),
        Reader((14, 14), short_side=(256, 480)),
        Reader((16, 16), crop=0.875, interpolation="bicubic"),
        Reader((12, 20), crop=0.95, interpolation="bilinear"),
        Reader((16, 16), squash=True, crop=0.8, interpolation="bicubic"),
    ],
)
def test_the_graph_resizes_as_our_readers_do(reader):
    run = runner(by_reader(GraphImage.from_input(), reader).model(3).SerializeToString())
    for image in NOISE:
        assert np.abs(run(image)[0][0] - reader.decode(image)).max() <= 2, image.shape


@pytest.mark.parametrize(
    "transform",
    [
        Resize((12, 20)),
        Resize(16, "squish", resamples=(Image.Resampling.BICUBIC, 0)),
        Resize(16, "pad"),
        Resize((12, 20), "pad", pad_mode="border"),
        RandomResizedCrop((12, 20)),
        RandomCrop(11),
        CropPad((19, 12)),
    ],
)
def test_the_graph_resizes_as_fastai_does(transform):
    run = runner(by_item_transforms(GraphImage.from_input(), Pipeline([transform])).model(3).SerializeToString())
    for image in (each for each in NOISE if len(each) > 1):
        theirs = np.array(transform(PILImage.create(image), split_idx=1))
        errors = np.abs(run(image)[0][0].transpose(1, 2, 0) - theirs)
        assert errors.mean() < 0.5 and np.quantile(errors, 0.99) <= 2, image.shape


def trained(head="trained", labels=GRADES, **options):
    dls = image_dls((PHOTOS, labels), size=16, bs=8, progress=False, **options)
    learn = head_learner(dls, tiny_net(), head)
    learn.fit(4)
    return learn


def exported(learn, images=PHOTOS):
    """The metadata and the decisions of the file, once it has been held against the learner."""
    session = onnxruntime.InferenceSession(to_onnx(learn, "out/model.onnx"))
    assert [path.name for path in Path("out").iterdir()] == ["model.onnx"]
    outputs = [session.run(None, {"image": np.array(image)}) for image in images]
    expected, _, decoded = learn.get_preds(dl=learn.dls.test_dl(images, bs=1), with_decoded=True)
    np.testing.assert_allclose([each[0] for each in outputs], expected, atol=0.01, rtol=0.002)
    decisions = np.array([each[-1] for each in outputs])
    if len(outputs[0]) == 2:
        assert (decisions == decoded.numpy()).mean() > 0.95
    return session.get_modelmeta().custom_metadata_map, decisions


def test_temperature_and_threshold_are_inside():
    learn = set_temperature(trained("ensemble", np.where(GRADES > 0, "é", "b")), 2.5)
    probabilities = learn.get_preds(dl=learn.dls.test_dl(PHOTOS))[0]
    threshold = float(probabilities[:, 0].sort().values[2:4].mean())
    notes, decisions = exported(keep_threshold(learn, ByThreshold(threshold, 0)))
    assert (decisions != probabilities.argmax(1).numpy()).sum() > 5
    assert json.loads(notes["classes"]) == ["b", "é"]
    assert (notes["positive"], float(notes["threshold"]), notes["temperature"]) == ("b", threshold, "2.5")
    assert b"site-packages" not in Path("out/model.onnx").read_bytes()


@pytest.mark.parametrize("head", ["adjusted", "adjusted_ordinal"])
def test_a_heads_rule_decides_in_the_file_and_in_the_table(head):
    learn = trained(head, np.digitize(np.arange(24), [14, 19]), task="grades")
    notes, decisions = exported(learn)
    for photo, file in zip(PHOTOS, FILES, strict=True):
        Image.fromarray(photo).save(file)
    table = predict(learn, FILES).set_index("file").loc[FILES]
    assert "rule" in notes and (decisions == table["predicted"].astype(int)).mean() > 0.95
    assert (decisions != table.filter(like="p(").to_numpy().argmax(1)).sum() > 2


def test_the_guides_snippet_reads_files_as_the_learner_does():
    guide = json.loads((Path(__file__).parents[1] / "nbs/tutorials/08_pytorch.ipynb").read_text(encoding="utf-8"))
    blocks = "".join(line for cell in guide["cells"] for line in cell["source"]).split("```")
    [snippet] = [block.removeprefix("python") for block in blocks if "InferenceSession" in block]
    learn = trained("trained")
    to_onnx(learn, "model.onnx")

    def run(image):
        image.save("new.jpg", "PNG")
        exec(snippet, found := {})
        return found

    cut_out = Image.fromarray(np.dstack([PHOTOS[0] // 4, PHOTOS[0][..., 0] // 128 * 200]))
    for image in cut_out, cut_out.convert("LA"), cut_out.convert("L"), cut_out.quantize():
        found = run(image)
        expected = learn.predict("new.jpg")[2]
        np.testing.assert_allclose(found["probabilities"], expected, atol=0.005)
        if image.mode != "P":
            bare, _ = found["session"].run(None, {"image": np.atleast_3d(np.array(image))})
            np.testing.assert_allclose(bare, expected, atol=0.005)
    assert "alpha" in found["session"].get_modelmeta().custom_metadata_map["input"]
    with pytest.raises(ValueError, match="more than 8 bits"):
        run(Image.new("I;16", (9, 9), 4000))


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) if torch.compiler.is_exporting() else x.sin()


def test_no_path_is_left_in_an_inner_graph():
    learn = trained("trained")
    learn.model = nn.Sequential(learn.model, nn.Softmax(1), Branching())
    data = to_onnx(learn, "model.onnx").read_bytes()
    assert b"then_branch" in data and b".py" not in data and str(Path(__file__).parent).encode() not in data


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_every_head(head):
    assert exported(trained(head, task="grades"))[0]["task"] == "grades"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"labels": GRADES * 100.5 + RNG.random(24), "task": "regression"},
        {"labels": np.array(["a", "a|b", "b|c"])[GRADES], "task": "multilabel", "head": "ensemble"},
        {"recipe": "sgd:short_side=256-480,ten_crop=True"},
        {"recipe": "sgd:flip_test=True,squash=True"},
    ],
)
def test_other_tasks_and_recipes(options):
    notes, _ = exported(trained(**options))
    assert ("classes" in notes) == (options.get("task") != "regression")


def stock_dls(block=CategoryBlock, labels=GRADES, image=PILImage, **options):
    for i, photo in enumerate(PHOTOS):
        Image.fromarray(photo).save(f"{i}.png")
    data = DataBlock((ImageBlock(image), block), get_y=dict(zip(map(Path, FILES), labels, strict=True)).get, **options)
    return data.dataloaders(list(map(Path, FILES)), bs=8, num_workers=0)


@pytest.mark.slow
def test_a_stock_learner_with_presizing():
    dls = stock_dls(item_tfms=Resize(40), batch_tfms=aug_transforms(size=16, min_scale=0.75))
    learn = vision_learner(dls, lambda pretrained: tiny_net(), pretrained=False, cut=2)
    dls.add_tfms([Normalize.from_stats([0.5, 0.4, 0.3], [0.2] * 3)], "after_batch")
    learn.fit(3, 0.01)
    learn.export("learner.pkl")
    assert json.loads(exported(load_learner("learner.pkl"))[0]["classes"]) == ["0", "1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["numbers", "labels", "grey", "torch's loss", "no resizing"])
def test_other_stock_learners(case):
    options = {
        "numbers": {"block": RegressionBlock, "labels": GRADES * 1.0},
        "labels": {"block": MultiCategoryBlock, "labels": [["a", "bcb"[grade]] for grade in GRADES]},
        "grey": {"image": PILImageBW},
    }
    dls = stock_dls(item_tfms=Resize(16), **options.get(case, {}))
    model = swap_head(as_backbone(tiny_net).build(1 if case == "grey" else 3), "trained", 1 if case == "numbers" else 3)
    learn = Learner(dls, model, loss_func=nn.CrossEntropyLoss() if case == "torch's loss" else None)
    learn.fit(3, 0.01)
    if case == "no resizing":
        dls.valid.after_item = Pipeline(dls.valid.after_item.fs[1:], split_idx=1)
    session = onnxruntime.InferenceSession(to_onnx(learn, "model.onnx"))
    expected = learn.predict(Path(FILES[0]))[2]
    expected = expected.softmax(0) if case == "torch's loss" else expected
    np.testing.assert_allclose(session.run(None, {"image": PHOTOS[0]})[0], expected, atol=0.01)


@pytest.mark.slow
def test_the_command_takes_a_study(capsys):
    study = quick(arch="compact", out="study", heads=["sparse"], seeds=1, epochs=1)
    assert main(["onnx", "study", "model.onnx"]) == 0
    [probabilities, _] = onnxruntime.InferenceSession("model.onnx").run(None, {"image": PHOTOS[0]})
    np.testing.assert_allclose(probabilities, study.learner().predict(PHOTOS[0])[2], atol=0.01)
    assert main(["onnx", "study", "model.onnx"]) == 2
    torch.save({}, "export.pkl")
    assert main(["predict", "export.pkl", "."]) == 2
    errors = capsys.readouterr().err
    assert "exists already" in errors and "load_learner" in errors


class Reverse(Callback):
    def after_pred(self):
        self.learn.pred = 9 * self.pred.flip(1)


@pytest.mark.slow
def test_what_cannot_be_followed_is_refused(monkeypatch):
    learn = trained()
    with pytest.raises(TypeError, match="takes a Learner"):
        to_onnx(learn.model, "model.onnx")
    with learn.added_cbs([Reverse()]), pytest.raises(ValueError, match="does not predict what this learner does"):
        to_onnx(learn, "model.onnx")
    deep = image_dls(([photo.astype(np.uint16) * 200 for photo in PHOTOS], GRADES), size=16, bs=8)
    with pytest.raises(ValueError, match="more than 8 bits"):
        to_onnx(head_learner(deep, tiny_net()), "model.onnx")
    with pytest.raises(ValueError, match="Cannot export the transform RatioResize"):
        to_onnx(Learner(stock_dls(item_tfms=[RatioResize(30), Resize(16)]), tiny_net(n_out=3)), "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"outheads\[onnx\]"):
        to_onnx(learn, "model.onnx")
    assert not Path("model.onnx").exists()


def test_a_file_for_batches_gives_each_image_what_predict_does():
    learn = head_learner(image_dls((PHOTOS, GRADES), size=16, progress=False), tiny_net(), head="plain")
    images = np.stack([np.array(Image.fromarray(photo).resize((31, 23))) for photo in PHOTOS[:5]])
    session = onnxruntime.InferenceSession(str(to_onnx(learn, "model.onnx", batch=True)))
    probabilities, decisions = session.run(None, {session.get_inputs()[0].name: images})
    expected = predict(learn, list(images))
    np.testing.assert_allclose(probabilities, expected.filter(like="p("), atol=0.01)
    assert decisions.shape == (5,)
