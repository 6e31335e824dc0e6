import os
import random
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

from outheads import image_dls
from outheads.data.demo import digits

matplotlib.use("Agg")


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
        monkeypatch.setattr("outheads.study.compare.write_report", lambda study, folder: None)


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
