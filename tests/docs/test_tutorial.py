"""The tutorial notebook, executed in a Jupyter kernel."""

import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from bundles.config.catalog import BUNDLES_DIR
from tests.docs.pages import DOCS_DIR


def test_tutorial_segments_and_fine_tunes(tiny_bundles, monkeypatch):
    shutil.copytree(tiny_bundles["stare"], "fm_unet_stare")
    monkeypatch.setenv("PYTHONPATH", str(BUNDLES_DIR))
    notebook = nbformat.read(DOCS_DIR / "tutorial.ipynb", as_version=4)

    NotebookClient(notebook, timeout=600).execute()

    assert Path("tutorial/retina_seg.png").exists()
    assert Path("tutorial/run/model.pt").exists()
    last_code_cell = [cell for cell in notebook.cells if cell.cell_type == "code"][-1]
    assert "image/jpeg" in last_code_cell.outputs[-1].data
