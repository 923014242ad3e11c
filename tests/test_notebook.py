"""The Colab notebook, run offline by a real kernel on the bundled model, in fp16 as on a T4."""

import re

import pytest
from helpers import ROOT
from manual import link_clone

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
# pip builds the package and says what it would install. It reads PIP_NO_BUILD_ISOLATION the wrong way round.
PIP = {"PIP_DRY_RUN": "1", "PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}


def test_every_cell_does_its_job(tmp_path, monkeypatch):
    for name, value in (PIP | {"HF_HUB_OFFLINE": "1"}).items():
        monkeypatch.setenv(name, value)
    clone = link_clone(tmp_path / "a clone")
    notebook = nbformat.read(ROOT / "examples" / "colab.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells if cell.cell_type == "code"}
    cells["settings"].source += f"\nSOURCE = MODEL = {str(clone)!r}\nDTYPE = 'float16'"
    nbclient.execute(notebook, cwd=tmp_path)

    printed = {name: "".join(x.text for x in cell.outputs if x.get("name") == "stdout") for name, cell in cells.items()}
    assert "Would install rwkv7-" in printed["install"]
    assert "torch.float16" in printed["load"]
    assert printed["chat"].strip()
    assert re.search(r"The youngest son got \w", printed["state"])
    assert len(re.findall(r"[1-9][\d,]* tokens a second", printed["speed"])) == 3
    assert printed["merge"].strip() == "A silver whistle opens it."
    assert (tmp_path / "my-adapter" / "adapter_model.safetensors").is_file()
