"""The code in the README, the manual and the notebooks runs."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
FIRST = ROOT / "docs" / "index.md"

pytestmark = pytest.mark.filterwarnings(
    "ignore:Estimated shape parameter",
    "ignore:Dataset.to_array:FutureWarning",  # raised inside ArviZ
)


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run(page, names):
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
        plt.close("all")
    return names


@pytest.fixture(scope="module")
def first_fit():
    return run(FIRST, {})


@pytest.mark.parametrize(
    "page",
    [p for p in sorted(FIRST.parent.glob("*.md")) if blocks(p) and p != FIRST],
    ids=lambda p: p.name,
)
def test_a_page_goes_on_from_the_first_fit(page, first_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not run(page, dict(first_fit))["fit"].problems


def test_the_readme_fits_the_trial():
    assert run(ROOT / "README.md", {})["fit"].params["dead_coef[value(bili)]"] == pytest.approx(
        1.37, abs=0.05
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.ipynb")), ids=lambda p: p.name)
def test_a_notebook_runs_and_plots(path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "ConvergenceWarning" not in str(outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
