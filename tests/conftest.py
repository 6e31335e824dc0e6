import os
import random
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from fastai.torch_core import default_device

from outheads import image_dls
from outheads.data.demo import digits

matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption("--any-device", action="store_true", help="run every test on the default device, whatever it is")


def _wants_accelerator(config):
    return "accelerator" in config.option.markexpr.replace("not accelerator", "")


def pytest_configure(config):
    """The ordinary tests compare exact numbers, so on any machine they keep to the CPU and to float32."""
    config.addinivalue_line("markers", "accelerator: the public surface on a GPU; run with `pytest -m accelerator`")
    if not (_wants_accelerator(config) or config.option.any_device):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["OUTHEADS_PRECISION"] = "float32"
        default_device(False)


def pytest_runtest_setup(item):
    on_cpu = default_device().type == "cpu"
    if item.get_closest_marker("accelerator") and on_cpu and not item.config.option.any_device:
        pytest.skip("needs a GPU, and `pytest -m accelerator`")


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
