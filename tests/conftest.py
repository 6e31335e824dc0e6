import os
import random
from contextlib import nullcontext
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from fastai.torch_core import default_device
from pretend_gpu import pretending

from outheads import image_dls
from outheads.data.demo import digits

matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption("--any-device", action="store_true", help="run every test on the default device, whatever it is")
    parser.addoption("--pretend", choices=["cuda", "mps"], help="run the accelerator tests on a pretend GPU")


def _wants_accelerator(config):
    return "accelerator" in config.option.markexpr.replace("not accelerator", "")


def pytest_configure(config):
    """The ordinary tests compare exact numbers, so on any machine they keep to the CPU and to float32."""
    config.addinivalue_line("markers", "accelerator: the public surface on a GPU; run with `pytest -m accelerator`")
    config.addinivalue_line("markers", "real_gpu: an accelerator test that needs real kernels, memory or processes")
    if not (_wants_accelerator(config) or config.option.any_device):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["OUTHEADS_PRECISION"] = "float32"
        default_device(False)


@pytest.fixture(autouse=True)
def _device(request):
    options, marked = request.config.option, request.node.get_closest_marker
    if options.pretend and marked("real_gpu"):
        pytest.skip("a pretend GPU cannot show this")
    with pretending(options.pretend) if options.pretend else nullcontext():
        if marked("accelerator") and default_device().type == "cpu" and not options.any_device:
            pytest.skip("needs `pytest -m accelerator`, with a GPU or --pretend")
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts seeded, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    yield
    matplotlib.pyplot.close("all")


@pytest.fixture(autouse=True)
def _no_report(request, monkeypatch):
    """Drawing a report takes longer than a tiny study does, so only the tests marked `report` get one."""
    if not request.node.get_closest_marker("report"):
        monkeypatch.setattr("outheads.study.api.write_report", lambda study, folder: None)
        monkeypatch.setattr("outheads.study.api.fit_learning_curve", lambda results: None)


@pytest.fixture
def dls():
    """100 training and 48 validation digits."""
    images, labels = digits()
    return image_dls((images[:240], labels[:240]), per_class=10, recipe="digits")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("OUTHEADS_DATA"):
        pytest.skip("OUTHEADS_DATA is not set")
    return Path(os.environ["OUTHEADS_DATA"])
