"""The input files of `ExternalSimulator`: Jinja2 templates, and static files.

This module is pickled by value, so that a worker does not import PyMC. So is `external_values`, the
only module of this package that it imports.
"""

from __future__ import annotations

import codecs
import hashlib
import mmap
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jinja2 import meta, nodes
from jinja2.filters import make_attrgetter

from bmc_pymc.simulators.external_values import format_field, format_value

# The maximum size of a static file that is held in memory and sent to a worker with each run. A
# larger file would slow those transfers, so each run copies it from its path.
_MAX_EMBEDDED_BYTE_COUNT = 2**20
_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
# The functions that a template can call, besides those of Jinja2 such as `range`.
_NUMPY_FUNCTION_NAMES = ("sqrt", "exp", "log", "sin", "cos", "tan")
# The Jinja2 filters that test the truth value of their sequence, which raises for a NumPy array.
_SEQUENCE_FILTER_NAMES = ("map", "select", "reject", "selectattr", "rejectattr")
_REFERENCE_NODES = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)


class StaticFile:
    """A file that each run receives unchanged. `digest` is the SHA-256 hash of its content."""

    required_names: frozenset[str] = frozenset()
    variable_names: frozenset[str] = frozenset()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_executable = os.access(path, os.X_OK)
        self.digest = _hash_file(path)
        is_small = path.stat().st_size <= _MAX_EMBEDDED_BYTE_COUNT
        self._content = path.read_bytes() if is_small else None

    def write_file(self, destination: Path, arguments: Mapping[str, Any]) -> None:
        """Write the file's original content, or raise if that is no longer available."""
        if self._content is not None:
            destination.write_bytes(self._content)
            return
        # A link would let one run modify the original, and so the input of the other runs.
        shutil.copyfile(self.path, destination)
        if _hash_file(destination) != self.digest:
            raise ValueError(
                f"{self.path} has changed since the ExternalSimulator was created; create it again"
            )


class TemplateFile:
    """A template and those that it includes, which are all read when this object is created.

    `max_number_width` is the maximum number of characters in a rendered number, or None.

    Attributes
    ----------
    sources
        The text of the template and of each one that it includes, by file name.
    variable_names
        The variables that the templates may read from the simulator's arguments.
    required_names
        Those of `variable_names` that the templates never assign, test or give a default.
    digest
        The SHA-256 hash of the templates' content.
    """

    def __init__(self, path: Path, max_number_width: int | None) -> None:
        self.path = path
        self.is_executable = os.access(path, os.X_OK)
        self._max_number_width = max_number_width
        self.sources: dict[str, str] = {}
        self._encoding = "ascii"
        trees = list(self._load_sources(path.name))
        if self._encoding == "ascii":
            self._encoding = "utf-8"
        self._called_names = {
            call.node.name
            for tree in trees
            for call in tree.find_all(nodes.Call)
            if isinstance(call.node, nodes.Name)
        }
        environment = self._create_environment()
        variable_names: set[str] = set()
        for name, tree in zip(self.sources, trees, strict=True):
            tree.set_environment(environment)
            try:
                variable_names |= meta.find_undeclared_variables(tree)
            except jinja2.TemplateSyntaxError as error:
                raise self._build_error(name, error.lineno, error.message) from None
        self.variable_names = frozenset(variable_names)
        self.required_names = self.variable_names.difference(*map(_find_optional_names, trees))
        identity = ascii([self._encoding, *self.sources.values()])
        self.digest = hashlib.sha256(identity.encode()).hexdigest()

    def _load_sources(self, name: str) -> Iterator[nodes.Template]:
        """Read the template `name` and all that it refers to, and yield their syntax trees."""
        source, encoding = _decode_text((self.path.parent / name).read_bytes())
        self.sources[name] = source
        if self._encoding == "ascii":
            self._encoding = encoding
        try:
            tree = jinja2.Environment().parse(source)
        except jinja2.TemplateSyntaxError as error:
            advice = "Put literal braces between {% raw %} and {% endraw %}"
            raise self._build_error(name, error.lineno, f"{error.message} ({advice})") from None
        yield tree
        reference: Any
        for reference in tree.find_all(_REFERENCE_NODES):
            if not isinstance(reference.template, nodes.Const):
                message = "an included file needs a constant name; choose among files with {% if %}"
                raise self._build_error(name, reference.lineno, message)
            included_name = reference.template.value
            included_path = self.path.parent / included_name
            if included_name in self.sources:
                continue
            if included_path.is_file():
                yield from self._load_sources(included_name)
            elif not getattr(reference, "ignore_missing", False):
                raise FileNotFoundError(
                    f"the template {self.path.parent / name} includes {included_path}, "
                    "which is not a file"
                )

    def _create_environment(self) -> jinja2.Environment:
        """Return an environment that keeps the template's line endings and every digit."""
        first_newline = re.search(r"\r\n|\r|\n", self.sources[self.path.name])
        newline: Any = first_newline[0] if first_newline else "\n"
        format_output = partial(format_value, max_width=self._max_number_width)
        environment = jinja2.Environment(
            # The loader returns (source, file name for tracebacks, up-to-date callback).
            loader=jinja2.FunctionLoader(
                lambda name: (self.sources[name], name, None) if name in self.sources else None
            ),
            undefined=jinja2.StrictUndefined,
            newline_sequence=newline,
            keep_trailing_newline=True,
            finalize=format_output,
        )
        environment.filters["field"] = format_field
        environment.filters["join"] = partial(_join_values, environment, format_output)
        for name in _SEQUENCE_FILTER_NAMES:
            environment.filters[name] = _accept_arrays(environment.filters[name])
        environment.policies["json.dumps_kwargs"] = {"default": lambda array: array.tolist()}
        functions = environment.globals | {"zip": partial(zip, strict=True)}
        functions |= {name: getattr(np, name) for name in _NUMPY_FUNCTION_NAMES}
        # A name that is never called, such as a column `range`, is a variable.
        environment.globals = {
            name: function for name, function in functions.items() if name in self._called_names
        }
        return environment

    @cached_property
    def _compiled_template(self) -> jinja2.Template:
        return self._create_environment().get_template(self.path.name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_template"}

    def write_file(self, destination: Path, arguments: Mapping[str, Any]) -> None:
        """Render the template with `arguments`, in the encoding of its source."""
        # Jinja2's `~` operator and filters such as `format` bypass `format_value`. These options
        # make NumPy print every element and digit there, and omit "np.float64" from scalars.
        print_options = np.printoptions(
            threshold=sys.maxsize, linewidth=sys.maxsize, floatmode="unique", legacy="1.25"
        )
        try:
            with print_options:
                content = self._compiled_template.render(arguments).encode(self._encoding)
        except Exception as error:
            locations = [
                (frame.filename, frame.lineno)
                for frame in traceback.extract_tb(error.__traceback__)
                if frame.filename in self.sources
            ]
            name, line_number = locations[-1] if locations else (self.path.name, None)
            cause = str(error)
            if "truth value of an array" in cause:
                cause = "a condition holds an array. A data column is one, so test `column[0]`"
            raise self._build_error(name, line_number, cause) from error
        destination.write_bytes(content)

    def _build_error(self, name: str, line_number: int | None, cause: object) -> ValueError:
        line_text = f", line {line_number}" if line_number else ""
        return ValueError(f"in the template {self.path.parent / name}{line_text}: {cause}")


def load_input_files(
    templates: Mapping[str, str | os.PathLike[str]], max_number_width: int | None
) -> dict[str, StaticFile | TemplateFile | None]:
    """Return the entries of a run's directory by relative path, with None for a subdirectory.

    A file that `templates` lists overrides a file of the same name from a directory that it lists.
    """
    if not isinstance(templates, Mapping):
        raise TypeError(
            "templates must be a dict from file name to template path, such as "
            f"{{'job.inp': 'job.inp.j2'}}, not {templates!r}"
        )
    file_paths: dict[str, Path] = {}
    directory_entries: dict[str, Path] = {}
    for name, source in templates.items():
        relative_path = Path(name)
        source_path = Path(source).expanduser().absolute()
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise ValueError(
                f"a key of templates must be a path inside the run's directory, not {name!r}"
            )
        if source_path.is_dir():
            for path in [source_path, *source_path.rglob("*", recurse_symlinks=True)]:
                directory_entries[str(relative_path / path.relative_to(source_path))] = path
        elif not source_path.is_file():
            raise FileNotFoundError(
                f"templates[{name!r}] must be the path of a file or a directory, but "
                f"{str(source_path)!r} is neither"
            )
        elif not relative_path.parts or str(relative_path) in file_paths:
            raise ValueError(f"each key of templates must name a distinct file, unlike {name!r}")
        else:
            file_paths[str(relative_path)] = source_path
    entries: dict[str, StaticFile | TemplateFile | None] = {}
    for name, path in sorted((directory_entries | file_paths).items()):
        if path.is_dir():
            entries[name] = None
        elif _is_template(path):
            entries[name] = TemplateFile(path, max_number_width)
        else:
            entries[name] = StaticFile(path)
    return entries


def _is_template(path: Path) -> bool:
    """Return whether a file is text that holds a Jinja2 tag."""
    if not path.stat().st_size:
        return False
    # A mesh can be too large to read into memory.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        content: bytes | mmap.mmap = mapping
        if mapping[:2] in _UTF16_ENCODINGS:
            content = _decode_text(mapping[:])[0].encode()

        def has_text(text: bytes) -> bool:
            return content.find(text) >= 0

        if has_text(b"\0"):
            return False
        return has_text(b"{{") or has_text(b"{%") or (has_text(b"{#") and has_text(b"#}"))


def _decode_text(content: bytes) -> tuple[str, str]:
    """Return the text of a file, and an encoding that converts it back to the same bytes."""
    for encoding in ("ascii", _UTF16_ENCODINGS.get(content[:2], "utf-8")):
        with suppress(UnicodeDecodeError):
            return content.decode(encoding), encoding
    return content.decode("latin-1"), "latin-1"


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_optional_names(tree: nodes.Template) -> set[str]:
    """Return the names that a template assigns, tests with `defined`, or gives a `default`."""
    names = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    names |= {macro.name for macro in tree.find_all(nodes.Macro)}
    names |= {statement.target for statement in tree.find_all(nodes.Import)}
    for statement in tree.find_all(nodes.FromImport):
        names |= {name if isinstance(name, str) else name[1] for name in statement.names}
    guard: Any
    for guard in tree.find_all((nodes.Filter, nodes.Test)):
        is_guard = guard.name in ("default", "d", "defined", "undefined")
        if is_guard and isinstance(guard.node, nodes.Name):
            names.add(guard.node.name)
    return names


def _accept_arrays(sequence_filter: Callable[..., Any]) -> Callable[..., Any]:
    """Return a filter that passes its sequence to `sequence_filter` as a list."""

    @jinja2.pass_context
    def apply_filter(context: Any, values: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
        return sequence_filter(context, list(values), *args, **kwargs)

    return apply_filter


def _join_values(
    environment: jinja2.Environment,
    format_item: Callable[[Any], Any],
    values: Iterable[Any],
    d: str = "",
    attribute: str | int | None = None,
) -> str:
    """Return `values`, each formatted by `format_item`, joined by the separator `d`.

    This replaces Jinja2's filter `join`, so `d` and `attribute` have that filter's names.
    """
    if attribute is not None:
        values = map(make_attrgetter(environment, attribute), values)
    return str(d).join(str(format_item(value)) for value in values)
