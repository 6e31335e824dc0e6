"""The worked example, with the cells that the quick tests skip, and then its commands. Nothing is downloaded."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import outheads
from outheads.cli import main

EXAMPLE = Path(__file__).parents[2] / "nbs/tutorials/00_xrays.ipynb"
STAND_IN = ["--arch", "compact", "--no-fine-tune"]


@pytest.mark.report
@pytest.mark.filterwarnings("ignore:compact does not seem to be pretrained")
def test_the_example_runs_in_python_and_in_the_shell(monkeypatch):
    *cells, _clean_up = nbformat.read(EXAMPLE, 4).cells
    names = {}
    monkeypatch.setattr(outheads, "choose", partial(outheads.choose, arch="compact", fine_tune=False))
    for cell in cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    text = "\n".join(cell.source for cell in cells)
    listed = re.findall(r"`([\w./]+)`", "".join(re.findall(r"(?m)^\| `.*? \|", text)))
    assert listed and [name for name in listed if not Path("study", name).exists()] == []

    shutil.rmtree("study")
    Path("model.onnx").unlink()
    for line in re.findall(r"(?m)^outheads (.*)", text):
        assert main(shlex.split(line) + (STAND_IN if line.startswith("choose") else [])) == 0
    [row] = pd.read_csv("grades.csv", dtype=str).to_dict("records")
    image = np.array(Image.open(row["file"]).convert("RGB"))
    _, decision = onnxruntime.InferenceSession("model.onnx").run(None, {"image": image})
    assert row["predicted"] == names["grades"][decision] == names["grade"]
