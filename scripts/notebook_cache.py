"""Execute the notebooks, and cache the executed copies in build/notebooks.

The repository stores notebooks without output. `make test-docs` executes all of them and saves the
copies. `make site` reuses each copy whose input digest is still current.
"""

import hashlib
import shutil
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import nbformat
from nbclient import NotebookClient

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
PACKAGE_DIRECTORY = PROJECT_DIRECTORY / "bmc_pymc"
CACHE_DIRECTORY = PROJECT_DIRECTORY / "build" / "notebooks"
NOTEBOOK_PATHS = sorted((PROJECT_DIRECTORY / "notebooks").glob("*.ipynb"))
# A cell may have to compile every Numba kernel that it uses, on a loaded machine.
CELL_TIMEOUT_SECONDS = 600


def compute_input_digest(notebook_path: Path) -> str:
    """Hash the notebook, the package's source and the versions of the installed distributions."""
    digest = hashlib.sha256()
    for path in [notebook_path, *sorted(PACKAGE_DIRECTORY.rglob("*.py"))]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    # The default search path is sys.path, which differs between pytest and MkDocs.
    installed = distributions(path=[sysconfig.get_path("purelib")])
    versions = [f"{package.name}=={package.version}" for package in installed]
    digest.update("\n".join(sorted(versions)).encode())
    return digest.hexdigest()


def find_missing_programs(notebook_path: Path) -> list[str]:
    """Return the `required_programs` in a notebook's metadata that are not on PATH."""
    metadata = nbformat.read(notebook_path, as_version=4).metadata
    return [name for name in metadata.get("required_programs", ()) if not shutil.which(name)]


def execute_notebook(notebook_path: Path) -> nbformat.NotebookNode:
    """Execute a notebook in a temporary directory, and record its input digest in its metadata."""
    notebook = nbformat.read(notebook_path, as_version=4)
    notebook.metadata["input_digest"] = compute_input_digest(notebook_path)
    with tempfile.TemporaryDirectory() as working_directory:
        client = NotebookClient(
            notebook,
            timeout=CELL_TIMEOUT_SECONDS,
            # Keep only the final state of each progress bar.
            coalesce_streams=True,
            resources={"metadata": {"path": working_directory}},
        )
        return client.execute()


def save_executed_notebook(notebook: nbformat.NotebookNode, notebook_path: Path) -> None:
    """Atomically write `notebook` as the cached copy of `notebook_path`."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    cache_path = CACHE_DIRECTORY / notebook_path.name
    temporary_path = cache_path.with_suffix(".tmp")
    nbformat.write(notebook, temporary_path)
    temporary_path.replace(cache_path)


def load_or_execute_notebook(notebook_path: Path) -> nbformat.NotebookNode:
    """Return the cached copy, after executing the notebook if that copy is missing or stale."""
    cache_path = CACHE_DIRECTORY / notebook_path.name
    if cache_path.is_file():
        notebook = nbformat.read(cache_path, as_version=4)
        if notebook.metadata.get("input_digest") == compute_input_digest(notebook_path):
            return notebook
    notebook = execute_notebook(notebook_path)
    save_executed_notebook(notebook, notebook_path)
    return notebook
