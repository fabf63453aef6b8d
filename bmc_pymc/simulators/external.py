"""`ExternalSimulator`: a simulator that writes input files, runs a program and reads its output."""

# Evaluated annotations would be pickled with the class.
from __future__ import annotations

import hashlib
import inspect
import keyword
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
import numpy as np
from numpy.typing import ArrayLike

from bmc_pymc.simulators.external_failures import record_failure
from bmc_pymc.simulators.external_process import (
    STDERR_NAME,
    STDOUT_NAME,
    create_run_directory,
    run_program,
)
from bmc_pymc.simulators.external_templates import load_input_files
from bmc_pymc.simulators.external_values import convert_argument, format_value

# The number of characters of a number that the solver CalculiX reads. It ignores the rest without
# a warning, so it would read 1.234567890123456e-05 as 1.23.
_CALCULIX_NUMBER_WIDTH = 20
# The names of CalculiX's executables, such as ccx and ccx_2.20.
_CALCULIX_NAME_PATTERN = r"ccx([_.-].*)?"
# The directory part of an absolute path, as in the arguments /data/mesh and --mesh=/data/mesh.
_DIRECTORY_PATTERN = r"(^|(?<==))/.*/(?=[^/])"
# The mode of an executable input file: the owner can read, write and execute it.
_EXECUTABLE_MODE = 0o700


class ExternalSimulator:
    """A simulator that runs a program on input files, which it renders from templates.

    Pass it to a model factory such as `calibration_model`, or to `run_design`, `propagate` or
    `sobol`, or call it with keyword arguments. Its arguments are the variables of its templates.
    Each run has a new temporary directory, which is deleted if the run succeeds.

    A run fails if the program exits with a nonzero status, is killed or exceeds `timeout`, or if
    `read_output` raises or returns no numbers. A direct call then raises `SimulatorError` with the
    end of the program's stderr. `sample` rejects the proposal, and `run_design` and `propagate`
    record a failed run.

    Parameters
    ----------
    command : list of str or os.PathLike
        The program and its arguments, which run without a shell. The program is a name on `PATH`,
        a path from the current directory, or a key of `templates`. A relative path in any other
        argument refers to the run's directory.
    templates : dict of str to str or os.PathLike
        Maps file names in the run's directory to the paths of Jinja2 templates, which are read
        now. A file without Jinja2 tags, such as a mesh, is copied unchanged, and a directory stands
        for all of its files. The file named ``stdin`` is the program's standard input. Numbers are
        written at full precision, and ``{{ value | field(10) }}`` fills a fixed-width field.
    read_output : callable
        Receives the run's directory as a `pathlib.Path`, and returns the simulator's outputs. The
        files ``stdout`` and ``stderr`` there hold what the program printed.
    timeout : float, optional
        The seconds after which the program and all of its child processes are ended.

    Attributes
    ----------
    command : list of str
        The program and its arguments, as given.
    input_files : dict
        The files of a run's directory by relative path, with None for a subdirectory.
    read_output : callable
        The function that reads a run's outputs.
    failure_directory : pathlib.Path
        Holds the directories of failed runs, until there are 100 of them or they take 1 GiB. It
        is created at the first failure.
    source_digest : str
        A hash of `command` and of the templates' content, which does not depend on their location.
        Run stores, checkpoints and results record it.

    Raises
    ------
    FileNotFoundError
        If the program, a template or a file that it includes does not exist.
    TypeError
        If an argument has the wrong type.
    ValueError
        If a template has a syntax error, or a file name or `timeout` is invalid.

    See Also
    --------
    calibration_model : Calibrate the simulator's parameters.
    run_design : Run it over a design, to train an emulator.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("spring.awk").write_text(
    ...     "BEGIN { {% for value in force %} print {{ value }} / {{ stiffness }}; {% endfor %} }"
    ... )
    >>> simulator = bmc.ExternalSimulator(
    ...     ["awk", "-f", "job.awk"],
    ...     templates={"job.awk": "spring.awk"},
    ...     read_output=lambda directory: np.loadtxt(directory / "stdout"),
    ...     timeout=60,
    ... )
    >>> simulator(force=[1.0, 2.0], stiffness=4.0)
    array([0.25, 0.5 ])
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        templates: Mapping[str, str | os.PathLike[str]],
        read_output: Callable[[Path], ArrayLike | Mapping[str, ArrayLike]],
        timeout: float | None = None,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("ExternalSimulator needs POSIX sessions; on Windows, use WSL")
        self.command = _validate_command(command)
        _validate_reader(read_output)
        self.read_output = read_output
        self._timeout = _validate_timeout(timeout)
        is_calculix = any(
            re.fullmatch(_CALCULIX_NAME_PATTERN, Path(text).name) for text in self.command
        )
        self.input_files = load_input_files(
            templates, _CALCULIX_NUMBER_WIDTH if is_calculix else None
        )
        if reserved_names := sorted(self.input_files.keys() & {STDOUT_NAME, STDERR_NAME}):
            raise ValueError(
                f"templates cannot have the file {reserved_names[0]!r}, which receives the "
                "program's output"
            )
        program, *self._program_arguments = self.command
        self._program = self._resolve_program(program)
        self.__name__ = Path(program).name
        self.__signature__ = self._build_signature()
        self.source_digest = self._compute_digest()
        self._failure_directory_name = f"bmc_pymc_failed_{uuid4().hex[:12]}"

    @property
    def failure_directory(self) -> Path:
        # A worker on another host has its own temporary directory.
        return Path(tempfile.gettempdir(), self._failure_directory_name)

    def _resolve_program(self, program: str) -> Path:
        """Return the program's absolute path, or its relative path if it is an input file."""
        input_file = self.input_files.get(str(Path(program)))
        if input_file is not None:
            input_file.is_executable = True
            return Path(program)
        path = Path(program).expanduser()
        # Links are not resolved, because a virtual environment's interpreter depends on its path.
        if found_path := shutil.which(str(path) if program.startswith("~") else program):
            return Path(found_path).absolute()
        if os.sep not in program:
            advice = (
                f"; write './{program}' for the file in this directory" if path.is_file() else ""
            )
            raise FileNotFoundError(f"the program {program!r} of command is not on PATH{advice}")
        if path.is_file():
            raise PermissionError(f"the program {path.absolute()} of command is not executable")
        raise FileNotFoundError(f"the program {path.absolute()} of command is not a file")

    def _build_signature(self) -> inspect.Signature:
        """Return a parameter for each template variable. An optional one defaults to None."""
        files = [file for file in self.input_files.values() if file is not None]
        required_names = {name for file in files for name in file.required_names}
        optional_names = {name for file in files for name in file.variable_names} - required_names
        parameters = [
            inspect.Parameter(
                name,
                # A Python keyword, such as `yield` or `lambda`, can only be positional-only.
                inspect.Parameter.POSITIONAL_ONLY
                if keyword.iskeyword(name)
                else inspect.Parameter.KEYWORD_ONLY,
                default=None if name in optional_names else inspect.Parameter.empty,
            )
            for name in [*sorted(required_names), *sorted(optional_names)]
        ]
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    def _compute_digest(self) -> str:
        """Hash the command and the input files, without the directories that hold them."""
        arguments = [re.sub(_DIRECTORY_PATTERN, "", text) for text in self._program_arguments]
        digests = {name: file.digest for name, file in self.input_files.items() if file is not None}
        # `sys.executable` ends in "python" or "python3", depending on how this process was started.
        program_name = "python" if self._program == Path(sys.executable) else self.__name__
        return hashlib.sha256(ascii([program_name, arguments, digests]).encode()).hexdigest()

    def __repr__(self) -> str:
        command = [str(self._program), *self._program_arguments]
        return f"<ExternalSimulator {command} of ({', '.join(self.__signature__.parameters)})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program once, and return the result of `read_output` as floats."""
        arguments = self._bind_arguments(args, kwargs)
        with create_run_directory() as directory:
            self._write_input_files(directory, arguments)
            command = [self._locate_program(directory), *self._program_arguments]
            failure = run_program(command, directory, self._timeout)
            read_error = None
            if failure is None:
                try:
                    return _convert_result(self.read_output(directory), arguments)
                except Exception as error:
                    read_error = error
                    failure = f"left unreadable output ({type(error).__name__}: {error})"
            texts = {name: format_value(value) for name, value in arguments.items()}
            cause = f"{self.__name__} {failure}"
            raise record_failure(cause, texts, directory, self.failure_directory) from read_error

    def _bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the templates' variables by name, and raise for a missing or invalid one."""
        parameters = self.__signature__.parameters
        positional_names = [name for name in parameters if keyword.iskeyword(name)]
        supplied = dict(zip(positional_names, args, strict=False)) | kwargs
        values = {name: value for name, value in supplied.items() if value is not None}
        required_names = {name for name in parameters if parameters[name].default is not None}
        if len(args) > len(positional_names):
            problem = "received positional arguments"
        elif unknown_names := sorted(supplied.keys() - parameters.keys()):
            problem = f"also received {unknown_names}"
        elif missing_names := sorted(required_names - values.keys()):
            problem = f"did not receive {missing_names}"
        else:
            return {name: convert_argument(name, value) for name, value in values.items()}
        raise TypeError(
            f"{self.__name__} takes the variables of its templates by name, {list(parameters)}, "
            f"but {problem}"
        )

    def _write_input_files(self, directory: Path, arguments: Mapping[str, Any]) -> None:
        for name, file in self.input_files.items():
            path = directory / name
            if file is None:
                path.mkdir(parents=True, exist_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            file.write_file(path, arguments)
            if file.is_executable:
                path.chmod(_EXECUTABLE_MODE)

    def _locate_program(self, directory: Path) -> str:
        """Return the program's path. A worker's host may have it elsewhere on its own `PATH`."""
        path = directory / self._program
        return str(path) if path.is_file() else shutil.which(path.name) or str(path)


def _validate_command(command: Any) -> list[str]:
    """Return the elements of `command` as strings."""
    if isinstance(command, str | bytes) or not isinstance(command, Sequence):
        raise TypeError(
            "command must be a list of the program and its arguments, such as "
            f"['ccx', '-i', 'job'], not {command!r}. It is run without a shell"
        )
    if not command:
        raise ValueError("command is empty; its first element must be the program")
    for element in command:
        if not isinstance(element, str | os.PathLike):
            raise TypeError(f"each element of command must be a string or a path, not {element!r}")
    texts = [os.fspath(element) for element in command]
    if isinstance(command[0], os.PathLike) and shutil.which(Path(texts[0]).absolute()):
        # `Path("./solver")` loses its "./", and would be looked up on PATH.
        texts[0] = os.path.join(os.curdir, texts[0])  # noqa: PTH118
    return texts


def _validate_reader(read_output: Any) -> None:
    """Raise unless `read_output` can be called with one argument, as every run calls it."""
    message = f"read_output must be a function of the run's directory, not {read_output!r}"
    if not callable(read_output):
        raise TypeError(message)
    try:
        inspect.signature(read_output).bind(Path())
    except TypeError as error:
        raise TypeError(f"{message}: {error}") from None
    except ValueError, NameError:
        # `read_output` has no readable signature: it is a built-in, or its annotations name types
        # that only a type checker imports.
        pass


def _validate_timeout(timeout: Any) -> float | None:
    """Return `timeout` as a float, or None if there is no limit."""
    if timeout is None or timeout == math.inf:
        return None
    message = f"timeout must be a positive number of seconds or None, not {timeout!r}"
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(message)
    if not float(timeout) > 0:
        raise ValueError(message)
    return float(timeout)


def _convert_result(result: Any, arguments: Mapping[str, Any]) -> Any:
    """Return a copy of `read_output`'s `result`, and raise if it has no number other than NaN.

    `result` may be a memory map of a file that is deleted after the run. `arguments` holds the
    simulator's arguments, whose array lengths give the number of rows.
    """
    row_counts = {len(value) for value in arguments.values() if isinstance(value, np.ndarray)}

    def convert_output(output: Any) -> np.ndarray:
        if np.asarray(output).dtype.kind not in "fiub":
            raise ValueError(f"read_output must return real numbers, not {output!r}")
        array = np.array(np.ma.filled(np.ma.asarray(output, dtype=float), np.nan))
        # `np.loadtxt` returns a scalar for an experiment that has one row.
        return np.atleast_1d(array) if row_counts == {1} else array

    is_mapping = isinstance(result, Mapping)
    arrays = [convert_output(output) for output in (result.values() if is_mapping else [result])]
    if all(np.isnan(array).all() for array in arrays):
        raise ValueError("read_output returned no values, or only NaN")
    if is_mapping:
        return {name: array[()] for name, array in zip(result, arrays, strict=True)}
    # A pandas Series keeps its labels, which `run_design` matches to its grid.
    return result.copy() if hasattr(result, "keys") else arrays[0][()]


# A worker that unpickled these modules by reference would import this package, and so PyMC.
for _suffix in ("", "_failures", "_process", "_templates", "_values"):
    cloudpickle.register_pickle_by_value(sys.modules[f"{__name__}{_suffix}"])
