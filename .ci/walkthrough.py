"""Run the walkthrough, and keep its outputs for the site. It needs the browser extra, and downloads a backbone."""

from pathlib import Path
from tempfile import TemporaryDirectory

import nbclient
import nbformat

WALKTHROUGH = Path(__file__).parents[1] / "nbs/tutorials/00_walkthrough.ipynb"
LIVE = "application/vnd.jupyter.widget-view+json"

if __name__ == "__main__":
    notebook = nbformat.read(WALKTHROUGH, 4)
    metadata = notebook.metadata.copy()
    with TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False)
    notebook.metadata = metadata
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.execution_count = None
        for output in cell.outputs:
            output.get("data", {}).pop(LIVE, None)  # which leaves the widget's still
            if "execution_count" in output:
                output.execution_count = None
    nbformat.write(notebook, WALKTHROUGH)
