"""Networks from hubs, folders and checkpoints: what they expect, their poolings, and their model files."""

import json
import pickle
import shutil
import warnings
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from fastai.learner import load_learner
from helpers import tiny_net
from PIL import Image
from torch import nn
from torch.testing import assert_close

from outheads import compare, fold, get_head, head_learner, image_dls, open_model, swap_head
from outheads.data.reader import Reader
from outheads.models.backbone import as_backbone
from outheads.models.expects import IMAGENET_STATS, Expects, from_processor, from_timm
from outheads.models.nets import low_res_stem
from outheads.recipes import RECIPES
from outheads.training.predictor import set_temperature
from outheads.training.saved import input_stats, model_card
from outheads.training.schedules import refining_rates
from outheads.utils.files import write_tensors

VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8, 12, 16], "depths": [1, 1, 1, 1]}
MEAN, STD = [0.2, 0.3, 0.4], [0.5, 0.6, 0.7]
NETWORKS = {
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**VIT)),
    "registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VIT)),
    "dinov3": lambda: hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**VIT, intermediate_size=16)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VIT, intermediate_size=16, num_labels=7)),
    "bare vit": lambda: hf.ViTModel(hf.ViTConfig(**VIT, intermediate_size=16), add_pooling_layer=False),
    "resnet": lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**STAGES, embedding_size=8, layer_type="basic")),
    "convnext": lambda: hf.ConvNextModel(hf.ConvNextConfig(**STAGES)),
    "convnextv2": lambda: hf.ConvNextV2Model(hf.ConvNextV2Config(**STAGES)),
}


def processor():
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    return hf.BitImageProcessor(**sizes, image_mean=MEAN, image_std=STD)


def saved(name):
    """A tiny network of transformers, which is also in the folder `name`."""
    model = NETWORKS[name]().eval()
    model.save_pretrained(name)
    processor().save_pretrained(name)
    return model


def photo(seed, size=(50, 70)):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def photos():
    for i in range(12):
        Path("photos", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        photo(i).save(f"photos/{'ab'[i % 2]}/{i}.png")
    return image_dls("photos", bs=4, progress=False)


def features(model, x):
    seen = []
    with get_head(model).register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        model.eval()(x)
    return seen[0]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_folder_gives_the_librarys_own_features_and_richer_ones(name):
    original, x = saved(name), torch.randn(2, 3, 32, 32)
    backbone = as_backbone(name)
    out, model = original(x, output_hidden_states=True), backbone.build().eval()
    own = features(model, x)
    if "logits" in out:
        assert_close(model(x), out.logits)
    else:
        assert_close(own, out.pooler_output if "convnext" in name else out.last_hidden_state[:, 0])

    rich = features(as_backbone(f"{name}:pool=rich").build(), x)
    earlier = out.hidden_states[-2]
    positions = earlier.flatten(2).mT if earlier.ndim == 4 else earlier[:, -16:]
    if name != "resnet":
        positions = nn.functional.layer_norm(positions, positions.shape[2:])
    assert torch.equal(rich[:, : own.shape[1]], own)
    expected = torch.cat([positions.mean(1), positions.std(1, correction=0)], 1)
    assert_close(rich[:, -expected.shape[1] :], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("arch", ["resnet18", "test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_rich_features_begin_with_the_own_ones(arch):
    backbone, x = as_backbone(arch, pretrained=False), torch.randn(2, 3, 160, 160)
    torch.manual_seed(0)
    own = features(backbone.build(), x)
    torch.manual_seed(0)
    module = backbone.build()
    rich = features(as_backbone(module).pooled("rich").build(), x)
    assert_close(rich[:, : own.shape[1]], own)
    assert rich.shape[1] > own.shape[1]


@pytest.mark.parametrize(("arch", "head"), [("dinov2:pool=rich", "ensemble"), ("resnet", "sparse"), ("vit", "dense")])
def test_a_folders_model_trains_and_then_needs_no_folder(photos, arch, head):
    saved(arch.partition(":")[0])
    learn, image = head_learner(photos, arch, head), photo(99, (90, 45))
    first = next(p for p in learn.model.parameters() if p.ndim == 4)
    before = first.clone()
    learn.unfreeze()
    learn.fit(1)
    assert not torch.equal(first, before)
    set_temperature(learn, 3.0)
    write_tensors(Path("model.safetensors"), learn.model.state_dict(), model_card(learn, as_backbone(arch), head))
    learn.export("learner.pkl", pickle_module=pickle)
    assert b"photos" not in Path("learner.pkl").read_bytes()
    shutil.rmtree(arch.partition(":")[0])
    for reopened in (open_model("model.safetensors"), load_learner("learner.pkl")):
        assert_close(reopened.predict(image)[2], learn.predict(image)[2])
    with pytest.raises(ValueError, match="is a pickle.*load_learner"):
        open_model("learner.pkl")


def test_loaders_that_were_made_first_are_read_again_whole_as_the_processor_would(photos):
    saved("dinov2")
    learn = head_learner(photos, "dinov2")
    images = [Image.open(name) for name in learn.dls.valid_ds.ids]
    expected = processor()(images, size={"height": 32, "width": 32}, return_tensors="pt")["pixel_values"]
    assert_close(learn.dls.valid.one_batch()[0].as_subclass(torch.Tensor), expected, atol=0.02, rtol=0)
    assert photos.valid.one_batch()[0].shape[2:] == (70, 50)
    for theirs in (photos.valid, photos.test_dl(photos.valid_ds.ids)):
        assert_close(learn.get_preds(dl=theirs)[0], learn.get_preds()[0])


@pytest.mark.parametrize(
    "library",
    [
        lambda: hf.ViTImageProcessor(size={"height": 32, "width": 48}),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875),
        lambda: hf.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size={"height": 32, "width": 32}),
        lambda: hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32, do_normalize=False),
        {"input_size": (3, 32, 32), "crop_pct": 0.9, "interpolation": "bicubic", "mean": MEAN, "std": STD},
        {"input_size": (3, 32, 32), "crop_pct": 0.8, "crop_mode": "squash", "interpolation": "bilinear"},
    ],
)
def test_images_are_prepared_as_the_library_prepares_them(library):
    expects = from_processor(library()) if callable(library) else from_timm(library)
    assert Expects(**json.loads(json.dumps(asdict(expects)))) == expects
    reader = Reader(expects.size, expects.squash, crop=expects.crop, interpolation=expects.interpolation)
    mean, std = (torch.tensor(each)[:, None, None] for each in expects.stats)
    for image in (photo(0, (100, 150)), photo(1, (30, 20)), photo(2, (32, 32))):
        if callable(library):
            theirs = library()(image, return_tensors="pt")["pixel_values"][0]
        else:
            theirs = timm.data.create_transform(**library)(image)
        assert_close(torch.tensor(reader.decode(image)) / 255, theirs * std + mean, atol=2.1 / 255, rtol=0)


def test_the_rule_for_sizes(photos):
    assert head_learner(photos, "resnet18", pretrained=False).dls is photos
    assert as_backbone("vit_b_16", pretrained=False).expects() == Expects((224, 224), fixed=True)
    told = tiny_net()
    told.pretrained_cfg = {"mean": MEAN, "std": STD}
    for module in (told, low_res_stem(timm.create_model("resnet18"))):
        assert as_backbone(module, pretrained=True).expects() is None
    small = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1)
    assert head_learner(photos, small).dls.one_batch()[0].shape[2:] == (32, 32)
    with pytest.raises(ValueError, match=r"runs only at \(32, 32\). Leave size out"):
        head_learner(image_dls("photos", size=48, bs=4), small)
    saved("vit")
    assert head_learner(image_dls("photos", size=48, bs=4), "vit").dls.one_batch()[0].shape[2:] == (48, 48)


def publish(folder, repository, monkeypatch):
    """Put `folder` in a cache of the hub's that is this test's own, and stay offline."""
    root, commit = Path("cache", f"models--{repository.replace('/', '--')}"), "0" * 40
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root.parent.absolute()))


def timms_spellings(monkeypatch):
    model, name = timm.create_model("test_resnet"), "test_resnet.r160_in1k"
    timm.models.save_for_hf(model, "net", safe_serialization=True)
    publish("net", f"timm/{name}", monkeypatch)
    names = ["./net", "local-dir:net", "test_resnet:weights=net/model.safetensors", name, f"hf-hub:timm/{name}"]
    return [*names, Path("net"), partial(timm.create_model, name, pretrained=True), lambda: deepcopy(model), model]


def torchvisions_spellings(monkeypatch):
    model = torchvision.models.resnet18()
    torch.save(model.state_dict(), "net.pth")
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: torch.load("net.pth"))
    return ["resnet18", "resnet18:weights=net.pth", torchvision.models.resnet18, lambda: deepcopy(model), model]


def transformers_spellings(monkeypatch):
    saved("dinov2")
    publish("dinov2", "someone/dinov2", monkeypatch)
    load = partial(hf.AutoModel.from_pretrained, "dinov2")
    return ["./dinov2", "local-dir:dinov2", "someone/dinov2", "hf-hub:someone/dinov2", lambda: load(), load()]


@pytest.mark.parametrize("size", [None, 48])
@pytest.mark.parametrize(
    ("spellings", "own_side", "interpolation"),
    [
        (timms_spellings, 160, "bilinear"),
        (torchvisions_spellings, 224, "bilinear"),
        (transformers_spellings, 32, "bicubic"),
    ],
)
def test_the_same_weights_are_treated_alike_under_every_spelling(
    photos, monkeypatch, spellings, own_side, interpolation, size
):
    def treatment(arch):
        dls = image_dls("photos", size=size, bs=4, progress=False)
        learn = head_learner(dls, arch, pretrained=True, warm_start=False)
        recipe = learn.opt_func, learn.lr, learn.wd, [type(cb) for cb in learn.cbs]
        return learn.dls.train_ds.reader, input_stats(learn), recipe, refining_rates(learn, learn.lr)

    first, *others = map(treatment, spellings(monkeypatch))
    assert others == [first] * len(others)
    reader, _, (_, lr, *_), _ = first
    assert (reader.size, reader.crop, reader.interpolation) == ((size or own_side,) * 2, 1, interpolation)
    assert lr == RECIPES["refine"].lr


@pytest.mark.slow
def test_a_study_trains_the_same_weights_alike_under_every_spelling(photos, monkeypatch):
    options = {"heads": ["trained"], "epochs": 2, "seeds": 1, "trials": 0, "n_jobs": 1, "progress": False}
    studies = [compare("photos", arch=arch, **options) for arch in timms_spellings(monkeypatch)[:3]]
    first, *others = (study.learner().predict(photo(0))[2] for study in studies)
    assert_close(others, [first] * 2)


class Wrapped(nn.Module):
    def __init__(self, inner, finish=lambda out: out):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, x):
        return self.finish(self.inner(x))


def test_a_wrapped_pretrained_module_gets_its_own_statistics(photos):
    saved("vit")
    timms = timm.create_model("test_efficientnet")
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    cases = [
        (Wrapped(hf.AutoModelForImageClassification.from_pretrained("vit"), lambda out: out.logits), (MEAN, STD)),
        (Wrapped(timms), (timms.pretrained_cfg["mean"], timms.pretrained_cfg["std"])),
        (nn.Sequential(*list(resnet.children())[:-1]), IMAGENET_STATS),
    ]
    for model, stats in cases:
        assert np.allclose(input_stats(head_learner(photos, model, pretrained=True)), stats)
    assert as_backbone("efficientnet_v2_l").stats(nn.Identity()) == ((0.5,) * 3, (0.5,) * 3)


def test_unknown_statistics_are_a_warning_and_noted_ones_are_kept(photos, dls):
    with pytest.warns(UserWarning, match="does not say how its images were standardised"):
        told = head_learner(photos, tiny_net(), pretrained=True).model
    first = head_learner(dls, tiny_net())
    told.pretrained_cfg = {"mean": MEAN, "std": STD}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*standardised")
        assert input_stats(head_learner(photos, first.model, pretrained=True)) == input_stats(first)
        learn = head_learner(photos, told, pretrained=True)
        head_learner(image_dls("photos", bs=4, recipe="finetune:stats=data"), tiny_net(), pretrained=True)
    assert np.allclose(input_stats(learn), (MEAN, STD))


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (NETWORKS["vit"], None),
        (NETWORKS["vit"], "classifier"),
        (NETWORKS["dinov2"], None),
        (lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**VIT, intermediate_size=16)), None),
        (lambda: Wrapped(tiny_net(), lambda out: {"logits": out}), None),
        (lambda: tiny_net()[:-1], None),
        (lambda: tiny_net()[:2], None),
        (lambda: timm.create_model("test_vit", num_classes=0), None),
    ],
)
def test_modules_that_return_no_plain_logits(build, layer):
    dls = image_dls(([np.array(photo(i)) for i in range(10)], [0, 1] * 5), size=32, bs=4, progress=False)
    for arch in (build(), build):
        learn = head_learner(dls, arch, "ensemble", layer=layer)
        learn.fit(1)
        assert learn.get_preds()[0].shape == (2, 2)


@pytest.mark.parametrize("name", ["dinov2", "vit"])
def test_a_wrapped_network_folds_and_takes_other_bands(name):
    saved(name)
    model, x = swap_head(as_backbone(name).build(5), "sparse", 3).eval(), torch.randn(2, 5, 32, 32)
    data = pickle.dumps(fold(model))
    assert b"outheads" not in data
    assert_close(pickle.loads(data)(x), model(x))


def test_checkpoints_and_identities():
    model = timm.create_model("test_resnet", num_classes=3)
    torch.save({"model": {f"module.{name}": value for name, value in model.state_dict().items()}}, "mine.pth")
    backbone = as_backbone("test_resnet:weights=mine.pth")
    assert torch.equal(backbone.build().conv1[0].weight, model.conv1[0].weight)
    identities = {backbone.identity(), backbone.identity(), backbone.pooled("rich").identity()}
    torch.save(timm.create_model("test_resnet").state_dict(), "mine.pth")
    saved("dinov2")
    identities |= {backbone.identity(), as_backbone("dinov2").identity()}
    torch.save(NETWORKS["dinov2"]().state_dict(), "dinov2/last.pt")
    identities |= {as_backbone("dinov2").identity(), as_backbone(Path("dinov2/last.pt")).identity()}
    assert len(identities) == 6
    built = as_backbone("dinov2/last.pt").build().body
    assert torch.equal(built.embeddings.cls_token, torch.load("dinov2/last.pt")["embeddings.cls_token"])


def test_a_timm_folder_needs_nothing_else_once_stored(photos):
    timm.models.save_for_hf(timm.create_model("test_resnet"), "mine", safe_serialization=True)
    learn = head_learner(photos, "mine")
    assert learn.dls.one_batch()[0].shape[2:] == (160, 160)
    write_tensors(Path("m.safetensors"), learn.model.state_dict(), model_card(learn, as_backbone("mine"), "trained"))
    shutil.rmtree("mine")
    assert_close(open_model("m.safetensors").predict(photo(0))[2], learn.predict(photo(0))[2])


def changed_config(**changes):
    saved("dinov2")
    path = Path("dinov2/config.json")
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")
    return "dinov2"


def checkpoint(content, name="mine.pt"):
    torch.save(content, name)
    return name


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (lambda: changed_config(num_hidden_layers=4), "do not fit its config.json"),
        (lambda: changed_config(hidden_size=32), "do not fit its config.json"),
        (lambda: changed_config(model_type="mine", auto_map={"AutoModel": "mine.Net"}), "never runs a model's own"),
        (lambda: changed_config(model_type="bert"), "no encoder of images"),
        (lambda: checkpoint(tiny_net().state_dict()), "as in arch='resnet18:weights=mine.pt'"),
        (lambda: f"test_resnet:weights={checkpoint(tiny_net())}", "holds more than weights"),
        (lambda: f"test_resnet:weights={checkpoint(tiny_net().state_dict())}", "is not for this ResNet"),
        (lambda: "./absent/model", "looks like a path"),
        (lambda: ".", "has no config.json"),
        (lambda: "small:pool=rich", "has no pool='rich'"),
        (lambda: "resnet18:pool=rch", "Did you mean 'rich'"),
    ],
)
def test_bad_sources_are_refused(arch, message):
    with pytest.raises((ValueError, OSError), match=message):
        as_backbone(arch()).build()


def test_a_folders_own_code_is_not_used():
    changed_config(auto_map={"AutoModel": "mine.Net", "AutoConfig": "mine.Config"})
    Path("dinov2/mine.py").write_text("open('ran', 'w')", encoding="utf-8")
    assert type(as_backbone("dinov2").build().body) is hf.Dinov2Model
    assert not Path("ran").exists()


def test_a_folder_without_a_processor_is_a_warning():
    NETWORKS["dinov2"]().save_pretrained("bare")
    with pytest.warns(UserWarning, match="no preprocessor_config.json"):
        assert np.allclose(as_backbone("bare").expects().stats, IMAGENET_STATS)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "resnet18.a1_in1k"])
def test_offline_the_error_says_what_to_download(name, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=f"hf download (timm/)?{name} --local-dir .* give its path as arch"):
        as_backbone(name).build()


@pytest.mark.slow
def test_a_study_of_a_folders_model_reopens_without_it(photos):
    saved("dinov2")
    options = {"heads": ["sparse"], "epochs": 1, "seeds": 1, "trials": 0, "n_jobs": 1, "progress": False}
    study = compare("photos", arch="dinov2", out="study", **options)
    expected = study.learner().predict(photo(0))[2]
    shutil.rmtree("dinov2")
    learn = type(study).open("study").learner()
    assert learn.dls.valid_ds.reader.interpolation == "bicubic"
    assert_close(learn.predict(photo(0))[2], expected)


@pytest.mark.slow
def test_dinov2_from_the_hub_gives_the_librarys_class_token():
    name, image = "facebook/dinov2-small", photo(0, (300, 200))
    try:
        backbone = as_backbone(name)
        expects, model = backbone.record, backbone.build()
    except OSError:
        pytest.skip("needs the hub, or its cache")
    reader = Reader(expects.size, expects.squash, crop=expects.crop, interpolation=expects.interpolation)
    mean, std = (torch.tensor(each)[:, None, None] for each in expects.stats)
    ours = features(model, (torch.tensor(reader.decode(image))[None] / 255 - mean) / std)
    theirs = hf.AutoModel.from_pretrained(name)(
        **hf.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    )
    assert torch.cosine_similarity(ours, theirs.pooler_output).item() > 0.999


def test_transformers_is_told_to_fetch_no_kernels(monkeypatch):
    saved("dinov2")
    load, asked = hf.Dinov2Model.from_pretrained, []
    monkeypatch.setattr(hf.Dinov2Model, "from_pretrained", lambda *a, **how: asked.append(how) or load(*a, **how))
    as_backbone("./dinov2").build()
    assert [how["use_kernels"] for how in asked] == [False]


def test_nothing_on_record_means_the_datas_statistics_however_it_is_spelled(photos):
    torch.save(as_backbone("compact").build().state_dict(), "mine.pth")
    expected = input_stats(head_learner(photos, tiny_net()))
    for arch in (tiny_net(), lambda: tiny_net(), "compact:weights=mine.pth"):
        with pytest.warns(UserWarning, match="does not say how its images were standardised"):
            assert input_stats(head_learner(photos, arch, pretrained=True, warm_start=False)) == expected


def private_archs(folder):
    """Every way to give weights that lie in `folder`, whose configurations hold that path too."""
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder / "timm", safe_serialization=True)
    config = hf.Dinov2Config(**VIT, output_dir=str(folder), run={"data": [str(folder)], "epochs": 3})
    hf.Dinov2Model(config).save_pretrained(folder / "dino")
    processor().save_pretrained(folder / "dino")
    timms_module = timm.create_model(f"local-dir:{folder}/timm", pretrained=True)
    shutil.copy(folder / "timm/model.safetensors", folder / "timm/jsmith.safetensors")
    return {
        "folder": str(folder / "timm"),
        "path": folder / "dino",
        "relative": "jsmith/dino:pool=rich",
        "local-dir": f"local-dir:{folder}/timm",
        "checkpoint": str(folder / "timm/jsmith.safetensors"),
        "weights": f"test_resnet:weights={folder}/timm/jsmith.safetensors",
        "timm's module": timms_module,
        "transformers' module": hf.AutoModel.from_pretrained(folder / "dino"),
    }


def test_what_is_shared_names_no_folder_or_file(photos):
    learners, cards = {}, {}
    for way, arch in private_archs(Path("jsmith").absolute()).items():
        backbone = as_backbone(arch, pretrained=True)
        assert "jsmith" not in backbone.public_name, way
        learners[way] = head_learner(photos, backbone, warm_start=False)
        cards[way] = model_card(learners[way], backbone, "trained")
    shutil.rmtree("jsmith")
    for way, learn in learners.items():
        write_tensors(Path("model.safetensors"), learn.model.state_dict(), cards[way])
        learn.export("learner.pkl")
        assert not [name for name in ("model.safetensors", "learner.pkl") if b"jsmith" in Path(name).read_bytes()], way
        if cards[way]["arch"]:
            x = torch.randn(2, 3, *learn.dls.train_ds.reader.size)
            assert_close(open_model("model.safetensors").model(x), learn.model.eval()(x))


def test_public_names_tell_weights_apart():
    for name in ("a", "b"):
        timm.models.save_for_hf(timm.create_model("test_resnet"), name, safe_serialization=True)
    shutil.copytree("a", "copy")
    a, b, copy = (as_backbone(f"./{name}").public_name for name in ("a", "b", "copy"))
    assert a == copy != b and a.startswith("test_resnet")
