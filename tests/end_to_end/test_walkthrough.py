"""The walkthrough, offline, in a real kernel that installs a wheel built from the sdist."""

import os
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


def python_without_outheads():
    """A new environment with links to all of this one's other packages, which saves installing torch again."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "outheads" not in path.name:
            (packages / path.name).symlink_to(path)
    return Path("env/bin/python").absolute()


def test_the_walkthrough_runs_from_top_to_bottom():
    subprocess.run([sys.executable, "-m", "build", "--outdir", ".", ROOT], check=True, capture_output=True)
    folders("mine", ["cats", "dogs"], n=10)
    notebook = nbformat.read(ROOT / WALKTHROUGH, 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("OFFLINE = False", "OFFLINE = True").replace('FOLDER = ""', 'FOLDER = "mine"')
        if cell.source.startswith("import importlib"):
            cell.source = cell.source.replace("\nREPOSITORY = ", '\nREPOSITORY = ""  # ')
    notebook.cells.append(nbformat.v4.new_code_cell("assert Path(oh.__file__).is_relative_to(Path('env').absolute())"))
    nbformat.write(notebook, "walkthrough.ipynb")
    code = "import nbclient, nbformat; print(nbformat.writes(nbclient.execute(nbformat.read('walkthrough.ipynb', 4))))"
    python = python_without_outheads()
    env = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([python, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("Against an equally tuned plain head") >= 2
    assert 'role=\\"alert' not in done.stdout
    assert all(Path(name).exists() for name in ("learner.pkl", "model.pt2", "my-study/report.html"))


def test_one_setting_feeds_the_install_cell_and_the_badges():
    shutil.copytree(ROOT / "nbs", "nbs")
    Path("settings.ini").write_text("[project]\nrepository = https://github.com/OWNER/NAME\n")
    runpy.run_path(str(ROOT / ".ci/repository.py"))["fill_in"](Path())
    assert 'REPOSITORY = \\"https://github.com/OWNER/NAME\\"' in Path(WALKTHROUGH).read_text()
    for name in (WALKTHROUGH, "nbs/index.ipynb"):
        assert f"/github/OWNER/NAME/blob/main/{WALKTHROUGH}" in Path(name).read_text()
