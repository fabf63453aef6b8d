"""The site executes a notebook only if its cached copy is missing or stale."""

from unittest.mock import Mock

import nbformat
import notebook_cache
import pytest


@pytest.fixture
def execute_mock(tmp_path, monkeypatch):
    """Redirect the cache to a temporary project, and replace the Jupyter kernel with a mock."""
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "example.ipynb")
    (tmp_path / "module.py").touch()
    monkeypatch.setattr(notebook_cache, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(notebook_cache, "CACHE_DIRECTORY", tmp_path / "cache")
    monkeypatch.setattr(notebook_cache, "distributions", lambda path: [])
    mock = Mock(side_effect=lambda client: client.nb)
    monkeypatch.setattr(notebook_cache.NotebookClient, "execute", lambda client: mock(client))
    return mock


def test_copy_saved_by_docs_tests_is_reused(execute_mock, tmp_path):
    notebook_path = tmp_path / "example.ipynb"
    notebook = notebook_cache.execute_notebook(notebook_path)
    notebook_cache.save_executed_notebook(notebook, notebook_path)
    assert notebook_cache.load_or_execute_notebook(notebook_path) == notebook
    assert execute_mock.call_count == 1


@pytest.mark.parametrize("edited_name", ["example.ipynb", "module.py"])
def test_edit_invalidates_cached_copy(edited_name, execute_mock, tmp_path):
    notebook_cache.load_or_execute_notebook(tmp_path / "example.ipynb")
    with (tmp_path / edited_name).open("a") as file:
        file.write("\n")
    notebook_cache.load_or_execute_notebook(tmp_path / "example.ipynb")
    assert execute_mock.call_count == 2
