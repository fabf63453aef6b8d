"""MkDocs hook that adds each notebook, with its output, as the page notebooks/<name>.md."""

import os
import re

import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter
from nbformat import NotebookNode
from notebook_cache import NOTEBOOK_PATHS, find_missing_programs, load_or_execute_notebook

# One line of tqdm output, such as "NUTS: 100%|#####| 4000/4000 [00:01<00:00, 2512 draws/s]".
PROGRESS_BAR_PATTERN = re.compile(r"^.*\d%\|.*\| \d+/\d+ \[.*\n?", re.MULTILINE)


def remove_progress_bars(notebook: NotebookNode) -> None:
    """Delete progress bars from the text output of `notebook`, in place. Warnings are kept."""
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if output.output_type == "stream":
                output.text = PROGRESS_BAR_PATTERN.sub("", output.text)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add one Markdown page for each notebook, and one image file for each figure."""
    exporter = MarkdownExporter()
    for notebook_path in NOTEBOOK_PATHS:
        if find_missing_programs(notebook_path) and not os.environ.get("CI"):
            # The page then shows the code without its output.
            notebook = nbformat.read(notebook_path, as_version=4)
        else:
            notebook = load_or_execute_notebook(notebook_path)
        remove_progress_bars(notebook)
        # unique_key is the prefix of the image file names.
        markdown, resources = exporter.from_notebook_node(
            notebook, resources={"unique_key": notebook_path.stem}
        )
        contents_by_name = {f"{notebook_path.stem}.md": markdown, **resources["outputs"]}
        for name, content in contents_by_name.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))
    return files
