"""The worked example, with the cells that the quick tests skip, and then its commands."""

import os
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from outheads.cli import main

EXAMPLE = Path(__file__).parents[2] / "nbs/tutorials/00_xrays.ipynb"
STAND_IN = ["--arch", "compact", "--no-fine-tune"]


def photograph(report, path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page = browser.new_page(viewport={"width": 900, "height": 720})
        page.goto(report.resolve().as_uri())
        page.screenshot(path=path)
        browser.close()


@pytest.mark.report
def test_the_example_runs_in_python_and_in_the_shell():
    *cells, _clean_up = nbformat.read(EXAMPLE, 4).cells
    names = {}
    for cell in cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    text = "\n".join(cell.source for cell in cells)
    listed = re.findall(r"`([\w./]+)`", "".join(re.findall(r"(?m)^\| `.*? \|", text)))
    assert listed and [name for name in listed if not Path("study", name).exists()] == []
    if folder := os.environ.get("OUTHEADS_SCREENSHOTS"):
        photograph(Path("study/report.html"), Path(folder, "report.png"))

    shutil.rmtree("study")
    Path("model.onnx").unlink()
    for line in re.findall(r"(?m)^outheads (.*)", text):
        assert main(shlex.split(line) + (STAND_IN if line.startswith("choose") else [])) == 0
    [row] = pd.read_csv("grades.csv", dtype=str).to_dict("records")
    image = np.array(Image.open(row["file"]).convert("RGB"))
    _, decision = onnxruntime.InferenceSession("model.onnx").run(None, {"image": image})
    assert row["predicted"] == names["grades"][decision] == names["grade"]
