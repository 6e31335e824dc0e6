"""The widgets in real JupyterLab and Chromium, with the newest ipywidgets and with Colab's."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from helpers import IMAGES
from PIL import Image
from playwright.sync_api import expect, sync_playwright

SETUP = """
import ipywidgets, torch, outheads as oh
from outheads.data.demo import digits

dls, learners = oh.image_dls(digits(), size=24, per_class=15, flip=False, progress=False), {}
for head in ("trained", "1to1", "ensemble"):
    torch.manual_seed(0)
    learn = learners[head] = oh.head_learner(dls, "small", head, lr=0.1 if head == "ensemble" else 0.03)
    with learn.no_bar(), learn.no_logging():
        learn.fit(20)
print("ipywidgets is", ipywidgets.__version__)
"""
WIDGETS = {
    "explorer": "oh.head_explorer()",
    "race": "oh.training_race(heads=['trained', 'ensemble'], epochs=10, seeds=2, trials=2, n_jobs=1)",
    "ablation": "oh.ablation_explorer(learners)",
    "inspector": "oh.ensemble_inspector(learn, steps=60)",
}
expect.set_options(timeout=120_000)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module", params=["8", "7.7.1"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def address(version, tmp_path_factory):
    """That of a notebook with the four widgets, on a server of its own."""
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    env = os.environ | {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    if version != "8":
        packages = [f"ipywidgets=={version}", "jupyterlab_widgets==1.1.11", "ipython_genutils"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", home / "old", *packages], check=True
        )
        env |= {"PYTHONPATH": str(home / "old"), "JUPYTER_PATH": str(home / "old/share/jupyter")}
    cells = [nbformat.v4.new_code_cell(code) for code in (SETUP, *WIDGETS.values())]
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), home / "widgets.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}"]
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    offline += ["--LabApp.extension_manager=readonly"]
    server = psutil.Popen([sys.executable, "-m", "jupyterlab", *flags, *offline], cwd=home, env=env)
    try:
        while not listening(port):
            assert server.poll() is None
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/doc/tree/widgets.ipynb?token={token}"
    finally:
        for process in [*server.children(recursive=True), server]:
            process.terminate()


@pytest.fixture(scope="module")
def page(address, version):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page = browser.new_page(viewport={"width": 1300, "height": 3600})
        page.set_default_timeout(60_000)
        page.goto(address)
        for _ in range(20):  # JupyterLab drops a request that comes before its kernel is ready
            expect(page.get_by_text("Python 3 (ipykernel) | Idle")).to_be_visible()
            page.get_by_role("menuitem", name="Run", exact=True).click()
            page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
            page.wait_for_timeout(2000)
            if page.locator(".jp-InputPrompt").first.inner_text() != "[ ]:":
                break
        expect(page.locator(".jp-OutputArea").first).to_contain_text(f"ipywidgets is {version}")
        yield page
        browser.close()


def widget(page, name):
    return page.locator(".jp-CodeCell").nth(1 + list(WIDGETS).index(name)).locator(".jp-OutputArea-output").last


def photograph(view, name, version):
    if folder := os.environ.get("OUTHEADS_SCREENSHOTS"):
        view.screenshot(path=Path(folder, f"{name}{'' if version == '8' else '-' + version}.png"))


def drag(slider, pixels):
    handle = slider.locator(".noUi-handle, .ui-slider-handle")
    handle.hover()
    box, mouse = handle.bounding_box(), slider.page.mouse
    mouse.down()
    mouse.move(box["x"] + pixels, box["y"] + box["height"] / 2, steps=4)
    mouse.up()


def redraws(image, action):
    expect(image).to_be_visible()
    before = image.get_attribute("src")
    action()
    expect(image).not_to_have_attribute("src", before)


def test_head_explorer(page, version):
    view = widget(page, "explorer")
    redraws(view.locator("img"), lambda: drag(view.locator(".widget-slider").nth(2), -200))
    expect(view).to_contain_text("n_heads=1")
    redraws(view.locator("img"), lambda: view.locator("select").select_option("trained"))
    expect(view).to_contain_text("39 trainable parameters")
    redraws(view.locator("img"), lambda: view.locator("select").select_option("sparse"))
    expect(view).to_contain_text("0 trainable parameters")
    photograph(view, "explorer", version)


def test_ablation_explorer(page, version):
    view = widget(page, "ablation")
    rows = view.locator("tr")
    expect(rows).to_have_count(3)
    whole = rows.nth(1).inner_text()
    drag(view.locator(".widget-slider"), 80)
    expect(rows.nth(1)).to_contain_text("10.0%")  # a 1-to-1 head without its neurons
    photograph(view, "ablation", version)
    view.get_by_role("button", name="keep only").click()
    expect(rows.nth(1)).to_have_text(whole, use_inner_text=True)


def test_ensemble_inspector(page, version):
    view = widget(page, "inspector")
    expect(view).to_contain_text("all 51 heads")
    maps, pictures = view.locator("img").all()

    def upload(name):
        with page.expect_file_chooser() as chooser:
            view.get_by_role("button", name="Upload").click()
        chooser.value.set_files(Path(name).resolve())

    redraws(maps, lambda: drag(view.locator(".widget-slider"), 60))
    Path("<b>notes.png").write_text("not an image")
    upload("<b>notes.png")
    expect(view.get_by_role("alert")).to_contain_text("<b>notes.png is not an image")
    Image.fromarray(IMAGES[3]).save("three.png")
    redraws(maps, lambda: upload("three.png"))
    expect(view.get_by_role("alert")).to_have_count(0)
    view.get_by_role("button", name="Draw what they look for").click()
    expect(pictures).to_be_visible()
    photograph(view, "inspector", version)


def test_training_race(page, version):
    view = widget(page, "race")
    start, stop = (view.get_by_role("button", name=name) for name in ("Start", "Stop"))
    view.locator("input[type=text]").fill("no such folder")
    start.click()
    expect(view.get_by_role("alert")).to_contain_text("no such folder does not exist")
    view.locator("input[type=text]").fill("")
    start.click()
    expect(view.locator("img")).to_be_visible()
    stop.click()
    expect(view).to_contain_text("Stopped.")
    assert not [p for p in psutil.Process().children(recursive=True) if "--heads" in p.cmdline()]
    redraws(view.locator("img"), start.click)
    expect(view).to_contain_text("Against an equally tuned plain head")
    expect(view).to_contain_text("compare(heads=['trained', 'ensemble'], epochs=10, seeds=2, trials=2, n_jobs=1)")
    photograph(view, "race", version)
