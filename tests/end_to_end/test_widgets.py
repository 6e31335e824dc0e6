"""The widgets in real JupyterLab and Chromium, with the newest ipywidgets and with Colab's."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from helpers import IMAGES
from PIL import Image
from playwright.sync_api import expect, sync_playwright

SETUP = """
import warnings
warnings.simplefilter("ignore", FutureWarning)
import ipywidgets, torch, outheads as oh
from outheads.data.demo import digits

dls, learners = oh.image_dls(digits(), size=24, per_class=15, flip=False, progress=False), {}
for head in ("plain", "1to1", "ensemble"):
    torch.manual_seed(0)
    learn = learners[head] = oh.head_learner(dls, "small", head, lr=0.1 if head == "ensemble" else 0.03)
    with learn.no_bar(), learn.no_logging():
        learn.fit(20)
print("ipywidgets is", ipywidgets.__version__)
"""
PROGRESS = """
images, labels = digits()
either = (labels == 3) | (labels == 8)
source = images[either], ["three" if label == 3 else "eight" for label in labels[either]]
options = dict(arch="compact", heads=["dense"], per_class=3, size=16, flip=False, epochs=40, seeds=1, trials=2)
study = oh.compare(source, out="study", n_jobs=2, **options)
"""
CLASSES = """
brief = dict(arch="compact", heads=["trained"], per_class=10, size=16, epochs=6, seeds=1, trials=0, progress=False)
oh.study_explorer(oh.compare(digits(), flip=False, n_jobs=1, **brief))
"""
SENSITIVE = """
with warnings.catch_warnings(action="ignore"):
    pair = images[either][:160], source[1][:160]
    keen = oh.choose(pair, arch=learners["plain"].model, size=24, sensitivity=0.9, positive="eight", progress=False)
oh.study_explorer(keen)
"""
RACE = """
oh.training_race(heads=["trained", "dense"], arch="compact", epochs=10, seeds=2, trials=2, n_jobs=1, out="race")
"""
WIDGETS = {
    "explorer": "oh.head_explorer()",
    "race": RACE,
    "ablation": "oh.ablation_explorer(learners)",
    "inspector": "oh.ensemble_inspector(learn, steps=60)",
    "progress": PROGRESS,
    "finished": "study = oh.compare(source, out='study')",
    "study": "oh.study_explorer(study)",
    "classes": CLASSES,
    "sensitive": SENSITIVE,
    "answers": "oh.model_explorer(keen.learner())",
    "review": "oh.label_review(keen)",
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
    """That of a notebook with the widgets, on a server of its own."""
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    env = os.environ | {f"JUPYTER_{kind}_DIR": str(home / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    if version != "8":
        packages = [f"ipywidgets=={version}", "jupyterlab_widgets==1.1.11", "ipython_genutils"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", home / "old", *packages], check=True
        )
        path = os.pathsep.join(filter(None, [str(home / "old"), env.get("PYTHONPATH")]))
        env |= {"PYTHONPATH": path, "JUPYTER_PATH": str(home / "old/share/jupyter")}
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
        page = browser.new_page(viewport={"width": 1300, "height": 9000})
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


def cell(page, name):
    return page.locator(".jp-CodeCell").nth(1 + list(WIDGETS).index(name))


def widget(page, name):
    return cell(page, name).locator(".jp-OutputArea-output").last


def photograph(view, name, version):
    if folder := os.environ.get("OUTHEADS_SCREENSHOTS"):
        view.page.wait_for_timeout(2000)  # for the last step of a drag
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
    expect(view.locator("img")).to_be_visible()
    photograph(view, "explorer", version)
    redraws(view.locator("img"), lambda: drag(view.locator(".widget-slider:visible").last, -200))
    expect(view).to_contain_text("n_heads=1")
    redraws(view.locator("img"), lambda: view.locator("select").select_option("plain"))
    expect(view).to_contain_text("39 trainable parameters")
    expect(view.locator(".widget-slider:visible")).to_have_count(0)
    view.locator("select").select_option("noise")
    expect(view).to_contain_text("noise:sigma=0.1")
    redraws(view.locator("img"), lambda: drag(view.locator(".widget-slider:visible"), 300))
    expect(view).to_contain_text('noise:sigma=1"')


def test_ablation_explorer(page, version):
    view = widget(page, "ablation")
    rows = view.locator("tr")
    expect(rows).to_have_count(3)
    whole = rows.nth(1).inner_text()
    redraws(view.locator("img"), lambda: drag(view.locator(".widget-slider"), 80))
    expect(rows.nth(1)).to_contain_text("10.0%")  # a 1-to-1 head without its neurons
    photograph(view, "ablation", version)
    redraws(view.locator("img"), view.get_by_role("button", name="keep only").click)
    expect(rows.nth(1)).to_have_text(whole, use_inner_text=True)


def test_ensemble_inspector(page, version):
    view = widget(page, "inspector")
    expect(view).to_contain_text("of the 51 heads vote")
    maps, pictures = view.locator("img").all()

    def upload(name):
        with page.expect_file_chooser() as chooser:
            view.get_by_role("button", name="Upload").click()
        chooser.value.set_files(Path(name).resolve())

    redraws(maps, lambda: drag(view.locator(".widget-slider"), 60))
    expect(view).to_contain_text("Label: ")
    view.get_by_role("button", name="Draw what they look for").click()
    expect(pictures).to_be_visible()
    photograph(view, "inspector", version)

    Path("<b>notes.png").write_text("not an image", encoding="utf-8")
    upload("<b>notes.png")
    expect(view.get_by_role("alert")).to_contain_text("<b>notes.png: it is empty, or not an image")
    expect(maps).to_be_hidden()
    Image.fromarray(IMAGES[3]).save("three.png")
    for pixels in (30, -30):
        upload("three.png")
        expect(view).to_contain_text("three.png")
        expect(view.get_by_role("alert")).to_have_count(0)
        drag(view.locator(".widget-slider"), pixels)
        expect(view).to_contain_text("Label: ")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(2100, 2100, 3), dtype=np.uint8)).save("large.png")
    assert Path("large.png").stat().st_size > 13e6
    upload("large.png")
    expect(view).to_contain_text("large.png Predicted")


def test_progress_is_not_red_and_a_finished_study_has_none(page, version):
    expect(cell(page, "progress").locator("progress")).to_be_visible()
    expect(widget(page, "study")).to_contain_text("sensitivity")
    expect(cell(page, "progress")).to_contain_text(re.compile(r"(\d+) of \1 epochs"))
    photograph(cell(page, "progress"), "progress", version)
    expect(cell(page, "finished").locator("progress")).to_have_count(0)
    expect(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)


def test_study_explorer(page, version):
    view = widget(page, "study")
    expect(view).to_contain_text("The study's own decisions, on")
    redraws(view.locator(".widget-image"), lambda: drag(view.locator(".widget-slider"), -600))
    expect(view).to_contain_text("Not a publishable score")
    expect(view.locator("tr", has_text="sensitivity")).to_contain_text("100.0%")
    expect(view.locator("tr", has_text="specificity")).to_contain_text(re.compile(r"specificity\s*0.0%"))
    view.get_by_role("button", name="The study's own decisions").click()
    expect(view).not_to_contain_text("Not a publishable score")
    drag(view.locator(".widget-slider"), -4)
    expect(view).to_contain_text("Not a publishable score")
    view.get_by_title("label three, predicted three").click()
    expect(view).to_contain_text("Label three, predicted three")
    expect(view.locator("figure img")).to_have_count(16)
    view.get_by_title("label eight, predicted three").click()
    expect(view).to_contain_text("Label eight, predicted three")
    photograph(view, "study", version)


def test_study_explorer_of_ten_classes(page, version):
    view = widget(page, "classes")
    counts = view.locator("button[title^=label]:visible")
    expect(counts).to_have_count(100)
    view.get_by_title("label 0, predicted 0").click()
    expect(view).to_contain_text("Label 0, predicted 0")
    photograph(view, "classes", version)
    view.locator("select").select_option("7")
    expect(counts).to_have_count(4)
    expect(view).to_contain_text("finding 7")


def test_an_untouched_explorer_keeps_the_studys_threshold_in_both_themes(page, version):
    view = widget(page, "sensitive")
    expect(view).to_contain_text("The study's own decisions, on")
    page.wait_for_timeout(1500)  # for the browser to send the slider's value back
    expect(view).not_to_contain_text("Not a publishable score")
    page.evaluate("document.documentElement.style.setProperty('--jp-ui-font-color1', 'white')")
    expect(view.get_by_title("label three, predicted three")).to_have_css("color", "rgb(0, 0, 0)")
    page.evaluate("document.documentElement.style.removeProperty('--jp-ui-font-color1')")


DROP = """bytes => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "three.png"));
    data.items.add(new File(["not an image"], "notes.png"));
    return data;
}"""


def test_model_explorer(page, version):
    view = widget(page, "answers")
    Image.fromarray(IMAGES[3]).save("three.png")
    files = page.evaluate_handle(DROP, list(Path("three.png").read_bytes()))
    drop = (
        """(button, data) => [0, 1].forEach(() => button.dispatchEvent(new DragEvent("drop", {dataTransfer: data})))"""
    )
    view.get_by_role("button", name="drop images here").evaluate(drop, files)  # the second comes while it is busy
    expect(view.get_by_role("alert")).to_contain_text(["notes.png", "notes.png"])
    expect(view).to_contain_text(re.compile(r"three.png\s*Predicted: three"))
    Image.new("L", (8, 8), 255).save("white.png")
    box = view.locator("input[type=text]:visible")
    box.fill("a typo")
    box.press("Enter")
    expect(view).to_contain_text("a typo does not exist")
    expect(box).to_have_value("a typo")
    box.fill(str(Path("white.png").resolve()))
    box.press("Enter")
    expect(view).to_contain_text("Unfamiliar")
    expect(view.locator("img")).to_have_count(3)
    photograph(view, "answers", version)


def test_label_review(page, version):
    view = widget(page, "review")
    menus = view.locator("select")
    expect(menus).to_have_count(8)
    photograph(view, "review", version)
    other = {"three": "eight", "eight": "three"}[menus.first.input_value()]
    menus.first.select_option(other)
    expect(view).to_contain_text("1 label(s) changed")
    view.get_by_role("button", name="Enlarge").first.click()
    expect(view.get_by_role("button", name="Shrink")).to_be_visible()
    assert view.locator("img").first.bounding_box()["width"] > 500
    view.locator("input[type=text]").fill(str(Path("new.csv").resolve()))
    view.get_by_role("button", name="Next page").click()
    view.get_by_role("button", name="Save").click()
    expect(view).to_contain_text("Saved 1 change(s)")
    assert len(Path("new.csv").read_text(encoding="utf-8").splitlines()) == 161


def studies_running():
    return [each for each in psutil.Process().children(recursive=True) if "--heads" in command_of(each)]


def command_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def test_training_race(page, version):
    view = widget(page, "race")
    start, stop = (view.get_by_role("button", name=name) for name in ("Start", "Stop"))
    view.locator("input[type=text]").fill("no such folder")
    start.click()
    expect(view.get_by_role("alert")).to_contain_text("no such folder does not exist")
    view.locator("input[type=text]").fill("digits")
    start.click()
    expect(view.locator(".widget-image")).to_be_visible()
    stop.click()
    expect(view).to_contain_text("Stopped.")
    assert not studies_running()

    view.locator("select").select_option(["plain", "adjusted"])
    start.click()
    expect(view).to_contain_text("Reading the data")
    page.wait_for_timeout(1500)  # more than one look at the folder, and less than the command takes to start
    expect(view.locator(".widget-image")).to_be_hidden(timeout=1)
    assert studies_running()

    cell(page, "race").locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(view).to_contain_text("The earlier race is stopped")
    assert not studies_running()
    start.click()
    expect(view).to_contain_text("Against an equally tuned plain head")
    expect(view.locator("table")).to_contain_text("dense")
    expect(view).to_contain_text("compare(heads=['trained', 'dense'], epochs=10, seeds=2, trials=2, arch='compact'")
    photograph(view, "race", version)
