"""The manual's code blocks and the notebooks run. `make test-docs` selects these tests."""

import nbformat
import pytest
from conftest import skip_or_fail
from notebook_cache import (
    NOTEBOOK_PATHS,
    execute_notebook,
    find_missing_programs,
    save_executed_notebook,
)
from reference import ROOT, run_code_blocks

pytestmark = pytest.mark.docs
PAGES_WITH_CODE = sorted(
    page.name
    for page in (ROOT / "docs").glob("*.md")
    if "```python" in page.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("page_name", PAGES_WITH_CODE)
def test_page_code_runs_after_readme_example(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "model" in run_code_blocks("README.md", f"docs/{page_name}")


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.name)
def test_notebook_is_stored_without_output(notebook_path):
    notebook = nbformat.read(notebook_path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.name)
def test_notebook_converges_and_displays_figures(notebook_path):
    for program in find_missing_programs(notebook_path):
        skip_or_fail(program)
    notebook = execute_notebook(notebook_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not any("ConvergenceWarning" in output.get("text", "") for output in outputs)
    # `make site` reuses this copy.
    save_executed_notebook(notebook, notebook_path)
