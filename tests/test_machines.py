"""What differs on users' machines: Windows' order of files, little memory, hospitals' DICOM, and the hub's models."""

import json
import re
from importlib.metadata import requires
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import huggingface_hub
import imagecodecs
import numpy as np
import pydicom
import pytest
import timm
import torch
import transformers as hf
from fastai.callback.core import Callback
from helpers import IMAGES, LABELS, quick, run_python
from numpy.testing import assert_allclose, assert_array_equal
from packaging.requirements import Requirement
from PIL import Image
from pydicom import uid

from outheads import choose, image_dls, open_model
from outheads.formats.pictures import load_image
from outheads.formats.volumes import read_scan
from outheads.models.backbone import as_backbone
from outheads.study import workers


def test_windows_draws_the_split_that_linux_does(monkeypatch):
    for i, name in enumerate("aBcDeFgHiJkLmNoPqRsTuVwX"):
        Path("data", "Cats" if i % 4 < 2 else "birds").mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[i]).save(Path("data", "Cats" if i % 4 < 2 else "birds", f"{name}.png"))
    expected = image_dls("data", progress=False).valid_ds.ids
    monkeypatch.setattr(Path, "__lt__", lambda a, b: PureWindowsPath(a) < PureWindowsPath(b), raising=False)
    assert sorted(map(Path, "Ba")) == [Path("a"), Path("B")]
    assert image_dls("data", progress=False).valid_ds.ids == expected


@pytest.mark.slow
def test_no_text_is_read_or_written_in_the_machines_own_encoding(monkeypatch):
    monkeypatch.setenv("PYTHONWARNDEFAULTENCODING", "1")
    table = ["label," + ",".join(f"pixel{i}" for i in range(64))]
    table += [f"é{label % 2}," + ",".join(map(str, x.ravel())) for x, label in zip(IMAGES[:60], LABELS, strict=False)]
    Path("pixels.csv").write_text("\n".join(table), encoding="utf-8")
    run_python("""
import warnings, outheads as oh
warnings.filterwarnings("error", category=EncodingWarning, module="outheads")
oh.compare("pixels.csv", heads=["trained"], epochs=1, seeds=1, trials=0, n_jobs=1, out="study")
assert oh.Study.open("study").learner().dls.vocab[0] == "\\xe90"
""")


@pytest.mark.parametrize(("gib", "images", "expected"), [(8, 0, 5), (8, 1.25, 2), (1, 0, 1), (256, 2, 32)])
def test_workers_fit_into_half_of_the_memory(monkeypatch, gib, images, expected):
    monkeypatch.setattr(workers, "effective_n_jobs", lambda n: 32 if n == -1 else n)
    monkeypatch.setattr(workers.psutil, "virtual_memory", lambda: SimpleNamespace(total=gib * 2**30))
    assert (workers.count_workers(None, images), workers.count_workers(7, images)) == (expected, 7)


class RoomForFive(Callback):
    def before_backward(self):
        if len(self.x) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory.")


def test_the_advised_batch_fits():
    options = {"heads": ["trained"], "seeds": 1, "epochs": 1, "cbs": RoomForFive()}
    advised = int(re.search(r"bs=(\d+)", quick(**options).runs["error"][0])[1])
    assert advised == 4 and set(quick(bs=advised, **options).runs["status"]) == {"ok"}


def dicom(pixels, bits, syntax=None, frame=None):
    data = pydicom.Dataset()
    data.SOPClassUID = uid.SecondaryCaptureImageStorage
    data.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", bits)
    if syntax:
        data.file_meta.TransferSyntaxUID, data.PixelData = syntax, pydicom.encaps.encapsulate([frame])
        data["PixelData"].VR = "OB"
    return data


@pytest.mark.parametrize("syntax", [uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless], ids=lambda u: u.keyword)
@pytest.mark.parametrize(("dtype", "bits", "bands"), [("u1", 8, 1), ("u1", 8, 3), ("u2", 12, 1), ("i2", 16, 1)])
def test_lossless_dicom_gives_its_pixels(syntax, dtype, bits, bands):
    pixels = np.random.randint(2**bits, size=(9, 14, bands)).astype(dtype).squeeze()
    unsigned = pixels.view(dtype.replace("i", "u"))
    if syntax == uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(unsigned)
    else:
        frame = imagecodecs.jpeg8_encode(unsigned, lossless=True, bitspersample=bits)
    dicom(pixels, bits, syntax, bytes(frame)).save_as("a.dcm", enforce_file_format=True)
    assert_array_equal(load_image(Path("a.dcm")).permute(1, 2, 0).squeeze(), pixels)
    assert np.isin(read_scan([Path("a.dcm")]).voxels, pixels).all()


def test_twelve_bit_jpeg_dicom_gives_nearly_its_pixels():
    pixels = np.add.outer(np.arange(16) * 150, np.arange(24) * 70).astype(np.uint16)
    frame = bytes(imagecodecs.jpeg8_encode(pixels, level=100, bitspersample=12))
    dicom(pixels, 12, uid.JPEGExtended12Bit, frame).save_as("a.dcm", enforce_file_format=True)
    assert_allclose(load_image(Path("a.dcm"))[0], pixels, atol=3)


def test_a_cut_jpeg_inside_a_whole_dicom_file_is_refused():
    pixels = np.random.randint(4096, size=(32, 32)).astype(np.uint16)
    frame = bytes(imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12))
    dicom(pixels, 12, uid.JPEGLosslessSV1, frame[:600]).save_as("a.dcm", enforce_file_format=True)
    with pytest.raises(ValueError, match="cut short"):
        load_image(Path("a.dcm"))


def test_an_empty_window_function_is_the_linear_one():
    data = dicom(np.array([[0, 100, 200]], np.uint16), 16)
    data.WindowCenter, data.WindowWidth, data.VOILUTFunction = 100.5, 101, ""
    data.save_as("a.dcm", enforce_file_format=True)
    assert_allclose(load_image(Path("a.dcm")).ravel(), [0, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize("arch", ["facebook/dinov3-vits16-pretrain-lvd1689m", "resnet18.a1_in1k"])
def test_a_gated_model_asks_for_a_login(monkeypatch, arch):
    def refuse(*args, **kwargs):
        response = SimpleNamespace(headers={}, request=None)
        raise huggingface_hub.errors.GatedRepoError("401 Client Error", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(timm.models._hub, "hf_hub_download", refuse)
    with pytest.raises(OSError, match="Accept the terms at https://huggingface.co/.*hf auth login"):
        as_backbone(arch).build()


def test_a_processor_of_images_and_text_in_one_file_is_read():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    hf.SiglipVisionModel(hf.SiglipVisionConfig(image_size=32, **sizes)).save_pretrained("siglip")
    settings = hf.SiglipImageProcessor(size={"height": 32, "width": 32}).to_dict()
    Path("siglip/processor_config.json").write_text(json.dumps({"image_processor": settings}), encoding="utf-8")
    found = as_backbone("./siglip").expects()
    assert (found.size, found.mean, found.std) == ((32, 32), (0.5,) * 3, (0.5,) * 3)


def test_a_timm_model_takes_the_arguments_that_its_config_lacks():
    saved = timm.create_model("test_vit", init_values=0.5).eval()
    timm.models.save_for_hf(saved, "uni", safe_serialization=True)
    config = json.loads(Path("uni/config.json").read_bytes()) | {"model_args": {}}
    Path("uni/config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(ValueError, match=r"as in './uni:init_values=1e-5'"):
        as_backbone("./uni").build()
    with pytest.raises(ValueError, match="must be numbers, true or false"):
        as_backbone("./uni:checkpoint_path=other")
    x = torch.rand(2, 3, 160, 160)
    torch.testing.assert_close(as_backbone("./uni:init_values=1e-5,img_size=160").build().eval()(x), saved(x))

    arch, rows = "./uni:init_values=1e-5,img_size=32", LABELS < 2
    study = choose((IMAGES[rows][:40], LABELS[rows][:40]), arch=arch, folds=2, out="study", progress=False)
    learn = open_model("study/model.safetensors")
    assert learn.dls.valid_ds.reader.size == (32, 32)
    torch.testing.assert_close(learn.predict(IMAGES[0])[2], study.learner().predict(IMAGES[0])[2])


COLAB = {"torch": "2.11", "fastai": "2.8.8", "transformers": "5.15", "protobuf": "5.29.5", "ipywidgets": "7.7.1"}


@pytest.mark.parametrize("package", ["outheads", "onnx", "onnxruntime", "onnxscript"])
def test_installing_upgrades_nothing_that_colab_has(package):
    wanted = [Requirement(each) for each in requires(package)]
    assert [str(each) for each in wanted if each.name in COLAB and COLAB[each.name] not in each.specifier] == []
