"""The walkthrough, offline, in a real kernel that installs a wheel built from the sdist."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbformat
from helpers import folders

ROOT = Path(__file__).parents[2]
WALKTHROUGH = "nbs/tutorials/00_walkthrough.ipynb"
COLAB = """
from types import SimpleNamespace
sys.modules["google.colab"] = SimpleNamespace()
sys.modules["google.colab.files"] = SimpleNamespace(download=lambda file: shutil.copy(file, "downloads"))
"""


def python_without_outheads():
    """A new environment with links to all of this one's other packages, which saves installing torch again."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "outheads" not in path.name:
            (packages / path.name).symlink_to(path)
    return Path("env/bin/python").absolute()


def as_a_reader_would_edit(source):
    """Offline, with a shorter study, a zip of one's own, and a stand-in for Colab's download."""
    source = source.replace("OFFLINE = False", "OFFLINE = True").replace('IMAGES = ""', 'IMAGES = "my images.zip"')
    source = source.replace("\nREPOSITORY = ", '\nREPOSITORY = ""  # ')
    source = source.replace("trials=3, seeds=3", "trials=2, seeds=2, epochs=2, n_jobs=1")
    return COLAB + source if ".download(" in source else source


def test_the_walkthrough_runs_from_top_to_bottom():
    subprocess.run([sys.executable, "-m", "build", "--outdir", ".", ROOT], check=True, capture_output=True)
    shutil.make_archive("my images", "zip", folders("mine", ["cats", "dogs"], n=15))
    Path("downloads").mkdir()
    notebook = nbformat.read(ROOT / WALKTHROUGH, 4)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.source = as_a_reader_would_edit(cell.source)
    [choosing] = [i for i, cell in enumerate(notebook.cells) if "oh.choose(" in cell.source]
    notebook.cells.insert(choosing, nbformat.v4.new_code_cell(notebook.cells[choosing].source))  # it can be run again
    notebook.cells.append(nbformat.v4.new_code_cell("assert Path(oh.__file__).is_relative_to(Path('env').absolute())"))
    nbformat.write(notebook, "walkthrough.ipynb")
    code = "import nbclient, nbformat; print(nbformat.writes(nbclient.execute(nbformat.read('walkthrough.ipynb', 4))))"
    python = python_without_outheads()
    env = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    done = subprocess.run([python, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Against an equally tuned plain head" in done.stdout and 'role=\\"alert' not in done.stdout
    plain, dense = (int(re.search(rf"{head}: (\d+)%", done.stdout)[1]) for head in ("plain", "dense"))
    assert dense > plain, "the walkthrough says that the dense head's places are right more often"
    assert re.search("Predicted: (cats|dogs)", done.stdout)
    assert Path("downloads/model.safetensors").read_bytes() in map(Path.read_bytes, Path().glob("offline-*/model.*"))
    assert "cats" in Path("downloads/report.html").read_text(encoding="utf-8")


def test_the_walkthrough_is_stored_with_its_outputs():
    """After a change to a cell, `python .ci/walkthrough.py` brings them back."""
    cells = [cell for cell in nbformat.read(ROOT / WALKTHROUGH, 4).cells if cell.cell_type == "code"]
    silent = ("import ", "IMAGES = ")
    assert [cell.source for cell in cells if not cell.outputs and not cell.source.startswith(silent)] == []
    assert not [output for cell in cells for output in cell.outputs if output.get("name") == "stderr"]


def test_the_walkthrough_links_to_no_notebook_that_its_download_lacks():
    assert [cell.source for cell in nbformat.read(ROOT / WALKTHROUGH, 4).cells if ".ipynb" in cell.source] == []


def test_one_setting_feeds_the_install_cell_and_the_badges():
    shutil.copytree(ROOT / "nbs", "nbs")
    Path("settings.ini").write_text("[project]\nrepository = https://github.com/OWNER/NAME\n", encoding="utf-8")
    runpy.run_path(str(ROOT / ".ci/repository.py"))["fill_in"](Path())
    assert 'REPOSITORY = \\"https://github.com/OWNER/NAME\\"' in Path(WALKTHROUGH).read_text(encoding="utf-8")
    for name in (WALKTHROUGH, "nbs/index.ipynb"):
        assert f"/github/OWNER/NAME/blob/main/{WALKTHROUGH}" in Path(name).read_text(encoding="utf-8")
