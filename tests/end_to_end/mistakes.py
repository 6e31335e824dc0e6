"""For each heading of the guide to errors, a function that makes that mistake."""

import sys
import traceback
import warnings
from concurrent.futures import Future
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from fastai.learner import Learner
from fastai.vision.all import CategoryBlock, MultiCategoryBlock, PILImage, Transform
from helpers import IMAGES, LABELS, block_dls, folders, quick, tiny_net
from PIL import Image, ImageOps
from torch import nn

import outheads as oh
from outheads.study.workers import Workers

DIGITS = IMAGES[:100], LABELS[:100]
COLOURED = np.stack([DIGITS[0]] * 3, axis=-1)
MISTAKES = {}


def explained_under(heading):
    return lambda mistake: MISTAKES.setdefault(heading, mistake)


def message_of(mistake, monkeypatch):
    """What a user might copy: an error's message and its traceback, a warning, or the text that `mistake` returns."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            return [mistake(monkeypatch)]
        except Warning as warning:
            return [f"UserWarning: {warning}"]
        except Exception as error:
            return [str(error), traceback.format_exc()]


def loaders():
    return oh.image_dls(DIGITS, progress=False)


def study(**options):
    return quick(DIGITS, **{"per_class": 3, "epochs": 1, "seeds": 1} | options)


def fit(learn):
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)


def stored_model():
    study(heads=["trained"], out="study")
    return next(Path("study").rglob("models/*.safetensors"))


@explained_under("Cannot read … of the …")
def broken_image(_):
    Path(folders("photos", ["cats", "dogs"]), "cats/0.png").write_bytes(b"cut short")
    oh.image_dls("photos")


@explained_under("Found no labelled images in …")
def empty_folder(_):
    Path("photos").mkdir()
    oh.choose("photos")


@explained_under("… is not a study: it has no study.json")
def not_a_study(_):
    oh.Study.open(folders("photos", ["cats"]))


@explained_under("Group … is in both …")
def patient_on_both_sides(_):
    files = sorted(map(str, folders("photos", ["cats", "dogs"]).resolve().rglob("*.png")))
    table = {
        "file": files,
        "label": ["cat"] * 5 + ["dog"] * 5,
        "patient": [*"1123456789"],
        "split": ["train", "test"] * 5,
    }
    oh.image_dls(pd.DataFrame(table), images="photos")


@explained_under("… one patient is in both …")
def named_patient_on_both_sides(_):
    for path in sorted(folders("photos", ["train/cats", "train/dogs", "test/cats", "test/dogs"]).rglob("*.png")):
        path.rename(path.with_stem(f"patient{path.stem}_1"))
    oh.image_dls("photos")


@explained_under("Cannot take labels from … label_col=")
def two_columns_of_labels(_):
    files = sorted(map(str, folders("photos", ["cats", "dogs"]).resolve().rglob("*.png")))
    table = {"file": files, "animal": ["cat"] * 5 + ["dog"] * 5, "coat": ["long", "short"] * 5}
    oh.image_dls(pd.DataFrame(table), images="photos")


@explained_under("The label … is the only negative one")
def uncertain_as_minus_one(_):
    oh.image_dls((DIGITS[0], DIGITS[1] % 3 - 1))


@explained_under("Cannot tell the order of the grades …")
def grades_in_ones_own_words(_):
    oh.image_dls(folders("photos", ["green", "ripe", "overripe"]), task="grades")


@explained_under("Kappa and the heads for grades need an order")
def grades_read_as_classes(_):
    dls = oh.image_dls(folders("photos", ["none", "mild", "severe"]), progress=False)
    oh.head_learner(dls, tiny_net, head="ordinal")


@explained_under("Both … could hold the masks")
def two_folders_of_masks(_):
    folders("training", ["images", "mask", "1st_manual"])
    oh.mask_dls("training")


@explained_under("smeared as by JPEG or smoothing")
def mask_saved_as_jpeg(_):
    mask = np.zeros((64, 64), np.uint8)
    mask[9:29, 9:29], mask[35:55, 35:55] = 255, 127
    for path in folders("data", ["scans"]).glob("scans/*.png"):
        Image.open(path).resize((64, 64)).save(path)
        Image.fromarray(mask).save(path.with_name(f"{path.stem}_mask.jpg"))
    oh.mask_dls("data/scans")


@explained_under("… need … pip install …")
def dicom_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    Path(folders("photos", ["ill", "well"]), "ill/scan.dcm").write_bytes(bytes(128) + b"DICM")
    oh.image_dls("photos")


@explained_under("… holds another study")
def other_epochs(_):
    study(epochs=3, out="study")
    study(epochs=4, out="study")


@explained_under("This study was begun with …")
def loss_left_out(_):
    study(loss=F.cross_entropy, out="study")
    study(out="study")


@explained_under("No verdict")
def one_seed(_):
    return study(seeds=1).verdict.splitlines()[-1]


@explained_under("… cannot be fitted to frozen features")
def frozen_ensemble(_):
    with warnings.catch_warnings(action="ignore"):
        oh.choose(DIGITS, arch=tiny_net, heads=["ensemble"], fine_tune=False)


@explained_under("This learner has no … Make one that has data")
def training_the_chosen_model(_):
    with warnings.catch_warnings(action="ignore"):
        oh.choose(DIGITS, arch=tiny_net, folds=2, progress=False).learner().fine_tune(1)


@explained_under("This model was fitted on every image it could be")
def scoring_the_chosen_model(_):
    with warnings.catch_warnings(action="ignore"):
        oh.choose(DIGITS, arch=tiny_net, folds=2, fine_tune=False, progress=False, out="study")
    oh.evaluate(oh.Study.open("study").learner(arch=tiny_net), split="test")


@explained_under("… is not known to have instructions for …")
def half_precision_on_a_cpu(_):
    study(precision="float16")


class Greedy(nn.Module):
    def forward(self, x):
        return torch.empty(2**58) if torch.is_grad_enabled() and self.training else x


@explained_under("Out of memory with batches of …")
def network_too_large(_):
    return study(arch=lambda: nn.Sequential(Greedy(), tiny_net()), heads=["trained"]).runs["error"].iloc[0]


@explained_under("CUDA out of memory")
def gpu_too_small(_):
    """The one message that is written out here, since it takes a GPU to make it."""
    return "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 392.00 MiB."


@explained_under("the worker gave no result")
def worker_killed(monkeypatch):
    dead = Future()
    dead.set_exception(RuntimeError("A worker process was unexpectedly terminated."))
    monkeypatch.setattr(Workers, "submit", lambda *_: dead)
    return study(heads=["trained"]).runs["error"].iloc[0]


@explained_under("Could not get arch …")
def hub_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path.cwd()))
    oh.choose(DIGITS)


@explained_under("Unknown arch …")
def owner_left_out(_):
    oh.head_learner(loaders(), "dinov2-small")


@explained_under("… does not seem to be pretrained")
def frozen_without_weights(_):
    oh.choose(DIGITS, arch="compact", fine_tune=False)


@explained_under("… does not say how its images were standardised")
def unknown_statistics(_):
    oh.head_learner(loaders(), tiny_net(), pretrained=True)


@explained_under("… does not run on inputs of shape …")
def wrong_size(_):
    oh.swap_head(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), "random", example=torch.rand(2, 3, 8, 8))


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        return torch.cat([self.left(x), self.right(x)], 1)


@explained_under("Cannot tell which is the output layer")
def two_output_layers(_):
    oh.swap_head(TwoOutputs(), "random", example=torch.rand(2, 4))


@explained_under("… would mix up an ensemble's heads")
def softmax_after_the_head(_):
    oh.swap_head(tiny_net().append(nn.Softmax(1)), "ensemble")


@explained_under("The dense head needs a feature map")
def image_too_small(_):
    oh.swap_head(tiny_net(), "dense", example=torch.rand(2, 3, 3, 3))


@explained_under("Only ResNets and DenseNets have a known last block")
def block_not_named(_):
    oh.swap_head(tiny_net(), "random_block")


@explained_under("Expected input batch_size (…) to match target batch_size (…)")
def ensemble_without_its_callback(_):
    fit(Learner(loaders(), oh.swap_head(tiny_net(), "ensemble")))


@explained_under("Expected target size …, got …")
def ensemble_without_its_loss(_):
    F.cross_entropy(oh.swap_head(tiny_net(), "ensemble")(torch.rand(32, 3, 8, 8)), torch.randint(10, (32,)))


@explained_under("The head is not in the optimiser")
def swapped_too_late(_):
    learn = oh.head_learner(loaders(), tiny_net())
    learn.create_opt()
    oh.swap_head(learn.model, "scaled")
    fit(learn)


@explained_under("No logit was negative in a whole epoch")
def sigmoid_after_a_relu(_):
    dls = block_dls(COLOURED, [[label] for label in DIGITS[1]], MultiCategoryBlock)
    fit(Learner(dls, oh.swap_head(tiny_net(), "1to1"), cbs=oh.EnsembleLossCallback()))


@explained_under("… has no rule yet")
def never_settled(_):
    head = oh.make_head("adjusted", 4, 2)
    head(torch.rand(2, 4)).sum().backward()
    head.eval()


def pet_learner():
    return oh.head_learner(oh.image_dls(folders("photos", ["cats", "dogs"]), progress=False), tiny_net)


@explained_under("Cannot tell which of … the sensitivity is for")
def positive_left_out(_):
    oh.evaluate(pet_learner(), sensitivity=0.9)


@explained_under("The loader has the class …, which the model never saw")
def new_class(_):
    oh.evaluate(pet_learner(), dl=oh.image_dls(folders("others", ["cats", "foxes"]), progress=False).valid)


@explained_under("it has …, and the model was trained on …")
def twelve_bits_for_a_model_of_eight(_):
    Image.fromarray(np.linspace(0, 4095, 64, dtype=np.uint16).reshape(8, 8)).save("deep.png")
    pet_learner().predict("deep.png")


@explained_under("… is a pickle")
def exported_learner(_):
    oh.head_learner(loaders(), tiny_net()).export("learner.pkl")
    oh.open_model("learner.pkl")


@explained_under("… was built from your own code")
def network_left_out(_):
    oh.open_model(stored_model())


@explained_under("The weights in … do not fit the network")
def other_network(_):
    oh.open_model(stored_model(), arch=tiny_net(width=20))


@explained_under("The checkpoint is from …, but the model has …")
def other_head(_):
    oh.make_head("scaled:alpha=0.5", 4, 2).load_state_dict(oh.make_head("scaled", 4, 2).state_dict())


@explained_under("Writing ONNX needs … Install the extra")
def onnx_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    oh.to_onnx(oh.head_learner(loaders(), tiny_net()), "model.onnx")


@explained_under("… Export the bare network")
def exporting_deep_images(_):
    dls = oh.image_dls((200 * DIGITS[0].astype(np.uint16), DIGITS[1]), progress=False)
    oh.to_onnx(oh.head_learner(dls, tiny_net()), "model.onnx")


def inverted(image: PILImage):
    return PILImage(ImageOps.invert(image))


@explained_under("Cannot export the … transform …")
def exporting_a_transform_of_ones_own(_):
    dls = block_dls(COLOURED, DIGITS[1], CategoryBlock, item_tfms=Transform(inverted))
    oh.to_onnx(Learner(dls, tiny_net()), "model.onnx")


@explained_under("Panel(children=…")
def widget_without_a_front_end(_):
    return repr(oh.head_explorer())
