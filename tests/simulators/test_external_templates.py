"""`ExternalSimulator` writes exactly the input files that its templates describe."""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bmc_pymc as bmc
from bmc_pymc.simulators.external_values import format_field, format_value


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def create_simulator(templates, command=("true",), **options):
    return bmc.ExternalSimulator(command, templates, lambda directory: 1.0, **options)


def collect_run_files(templates, command=("true",), **arguments):
    """Make one run, and return the content of its input files by relative path.

    A directory has the content None.
    """
    contents = {}

    def read_files(directory):
        for path in directory.rglob("*"):
            if path.name not in ("stdout", "stderr"):
                content = path.read_bytes() if path.is_file() else None
                contents[str(path.relative_to(directory))] = content
        return 1.0

    bmc.ExternalSimulator(command, templates, read_files)(**arguments)
    return contents


def render_template(source, /, **arguments):
    write_files({"template": source})
    content = collect_run_files({"input": "template"}, **arguments)["input"]
    return content.decode() if isinstance(source, str) else content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_and_line_endings_are_kept(encoding, newline):
    source = "** 20 °C\x85\x0c\n{{ a }}, {{ name }}, {{ name == 'Stähl' }}\n\n"
    expected = "** 20 °C\x85\x0c\n1.5, Stähl, True\n\n"
    source, expected = (text.replace("\n", newline).encode(encoding) for text in (source, expected))
    assert render_template(source, a=1.5, name="Stähl") == expected


@pytest.mark.parametrize(
    "expression",
    [
        "{{ x }}",
        "{{ x | list }}",
        "{{ x | tojson }}",
        "{{ x * 1 }}",
        "[{{ x | join(', ') }}]",
        "[{% for value in x %}{{ value }}{{ ', ' if not loop.last }}{% endfor %}]",
        "{{ x | list | string }}",
        "{{ ('' ~ x)[1:-1].split() | map('float') | list }}",
    ],
)
def test_long_array_is_written_exactly(expression):
    rng = np.random.default_rng(1)
    values = rng.normal(size=1200) * 10.0 ** rng.integers(-30, 30, 1200)
    with np.printoptions(precision=2, threshold=5, legacy="1.13"):
        assert json.loads(render_template(expression, x=values)) == values.tolist()


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        ("{{ a }}", {"a": 0.1 + 0.2}, "0.30000000000000004"),
        ("{{ a }}", {"a": np.float32(0.1)}, "0.10000000149011612"),
        ("{{ a }} {{ b }} {{ c }}", {"a": np.int64(3), "b": np.True_, "c": 3.0}, "3 True 3.0"),
        ("{{ a * 2 }}", {"a": [1.0, 2.0]}, "[2.0, 4.0]"),
        ("{{ a }}", {"a": np.eye(2)}, "[[1.0, 0.0], [0.0, 1.0]]"),
        ("{{ a[0] }} {{ a }}", {"a": pd.Series(["007", "1e3"], [5, 6])}, '007 ["007", "1e3"]'),
        ("{{ a }}", {"a": "{{ 1 + 1 }} <&> $(date)"}, "{{ 1 + 1 }} <&> $(date)"),
        ("{{ a.b }}", {"a": {"b": 2.5}}, "2.5"),
        ("{{ sqrt(a) }} {{ range }}", {"a": 4.0, "range": 2.0}, "2.0 2.0"),
        ("{{ yield }} {{ lambda }}", {"yield": 1.0, "lambda": 2.0}, "1.0 2.0"),
        ("{% for u, v in zip(a, b) %}{{ u * v }};{% endfor %}", {"a": [2], "b": [4]}, "8;"),
        ("{{ a | default(5) }} {{ b is defined }}", {}, "5 False"),
        ("{% if a %}{% set b = 1 %}{% else %}{% set b = 2 %}{% endif %}{{ b }}", {"a": 0}, "2"),
        ("{{ a | field(8) }}{{ b | field(4) }}", {"a": 1e-5 / 3, "b": 12}, "3.333e-6  12"),
        ("{{ a | map('field', 5) | join }}", {"a": [100.0, 1e9]}, " 100. 1.e9"),
    ],
)
def test_rendered_text(source, arguments, expected):
    assert render_template(source, **arguments) == expected


@given(st.floats(min_value=-1e300, max_value=1e300), st.integers(8, 26))
def test_field_has_its_width_and_all_the_digits_that_fit(value, width):
    text = format_field(value, width)
    assert len(text) == width
    assert "." in text
    # A sign, a point and an exponent such as e-300 take seven characters.
    digit_count = width - 7
    assert math.isclose(float(text), value, rel_tol=5.01 * 10.0**-digit_count)
    assert float(format_value(value)) == value


def test_includes_see_loop_variables_and_contribute_arguments():
    write_files(
        {
            "deck/job": "{% from 'lib/macros' import double %}"
            "{% for load in loads %}{% include 'lib/step' %}{% endfor %}{{ double(a) }}"
            "{% include '../material' %}{% include 'absent' ignore missing %}",
            "deck/lib/macros": "{% macro double(value) %}{{ 2 * value }}{% endmacro %}",
            "deck/lib/step": "{{ load * scale }}\n",
            "material": " µ {{ mu }}".encode("latin-1"),
        }
    )
    files = collect_run_files({"job": "deck/job"}, loads=[1.0, 2.0], scale=3.0, a=4.0, mu=0.5)
    assert files == {"job": "3.0\n6.0\n8.0 µ 0.5".encode("latin-1")}


def test_directories_and_static_files_are_copied():
    static_files = {
        "case/mesh.bin": b"\0{{ \xff\r\n\n",
        "case/mixed.txt": b"a\r\nb\n${#names[@]}\r",
        "case/empty.txt": b"",
    }
    write_files(static_files | {"case/system/a": "{{ a }}", "case/b": "old", "new": "{{ b }}"})
    Path("case/results").mkdir()
    files = collect_run_files({"./case/b": "new", "case": "case", "x/y": "new"}, a=1.0, b=2.0)
    assert files == static_files | {
        **dict.fromkeys(["case", "case/results", "case/system", "x"]),
        "case/system/a": b"1.0",
        "case/b": b"2.0",
        "x/y": b"2.0",
    }


def test_large_static_file_is_protected_from_runs_and_checked_for_edits():
    mesh = b"1, 0.0, 0.0\n" * 100_000
    write_files({"mesh": mesh})
    simulator = create_simulator({"mesh": "mesh"}, ["sh", "-c", "echo 2 >> mesh"])
    simulator()
    assert Path("mesh").read_bytes() == mesh
    write_files({"mesh": mesh.replace(b"1", b"2", 1)})
    with pytest.raises(ValueError, match="mesh has changed"):
        simulator()


def test_digest_depends_on_content_and_not_on_location():
    contents = {"job": "{% include 'part' %}", "part": "{{ a }}", "mesh": "1", "run": "#!/bin/sh"}

    def compute_digest(directory_name, edits=None, option="-a"):
        directory = Path(directory_name).absolute()
        write_files({directory / name: text for name, text in (contents | (edits or {})).items()})
        (directory / "run").chmod(0o755)
        command = [directory / "run", option, directory / "mesh", f"--mesh={directory}/mesh"]
        templates = {name: directory / name for name in ("job", "mesh")}
        return create_simulator(templates, command).source_digest

    digest = compute_digest("original")
    assert compute_digest("moved here") == digest
    assert compute_digest("original", option="-b") != digest
    for name in ("job", "part", "mesh"):
        assert compute_digest("original", {name: contents[name] + " "}) != digest


def test_templates_are_read_once():
    write_files({"deck/job": "{% include 'part' %}", "deck/part": "{{ a }}", "deck/mesh": "2\n"})
    simulator = bmc.ExternalSimulator(
        ["cat", "mesh", "job"],
        {"job": "deck/job", "mesh": "deck/mesh"},
        lambda directory: np.loadtxt(directory / "stdout"),
    )
    shutil.rmtree("deck")
    assert simulator(a=1.0).tolist() == [2.0, 1.0]


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        ("\n{{ a ", ValueError, "job, line 2: unexpected end"),
        ("{{ a | nonesuch }}", ValueError, "job, line 1: No filter named 'nonesuch'"),
        ("{% include 'absent' %}", FileNotFoundError, "includes .*absent"),
        ("{% include name %}", ValueError, "constant name"),
    ],
)
def test_invalid_template_is_refused(source, error_type, message):
    write_files({"job": source})
    with pytest.raises(error_type, match=message):
        create_simulator({"job": "job"})


@pytest.mark.parametrize(
    ("changes", "error_type", "message"),
    [
        ({"command": "true --flag"}, TypeError, "without a shell"),
        ({"command": []}, ValueError, "command is empty"),
        ({"command": ["true", 4]}, TypeError, "string or a path, not 4"),
        ({"command": ["no-such-solver"]}, FileNotFoundError, "'no-such-solver' .* not on PATH"),
        ({"command": ["job"]}, FileNotFoundError, "write './job'"),
        ({"command": ["./job"]}, PermissionError, "not executable"),
        ({"command": ["bin/solver"]}, FileNotFoundError, "bin/solver of command is not a file"),
        ({"templates": ["job"]}, TypeError, "templates must be a dict"),
        ({"templates": {"job": "absent"}}, FileNotFoundError, r"templates\['job'\]"),
        ({"templates": {"../job": "job"}}, ValueError, "inside the run's directory"),
        ({"templates": {"/job": "job"}}, ValueError, "inside the run's directory"),
        ({"templates": {"a": "job", "./a": "job"}}, ValueError, "distinct file"),
        ({"templates": {"stdout": "job"}}, ValueError, "'stdout'"),
        ({"read_output": "out.txt"}, TypeError, "read_output must be a function"),
        ({"read_output": lambda directory, time: 1}, TypeError, "missing .* 'time'"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"timeout": math.nan}, ValueError, "timeout must be a positive"),
        ({"timeout": "60"}, TypeError, "timeout must be a positive"),
    ],
)
def test_invalid_argument_is_refused(changes, error_type, message):
    write_files({"job": "{{ a }}"})
    arguments = {"command": ["true"], "templates": {}, "read_output": lambda directory: 1}
    with pytest.raises(error_type, match=message):
        bmc.ExternalSimulator(**arguments | changes)


@pytest.mark.parametrize(
    ("source", "arguments", "error_type", "message"),
    [
        ("{{ a }}", {}, TypeError, r"did not receive \['a'\]"),
        ("{{ a }}", {"a": 1, "b": 2}, TypeError, r"also received \['b'\]"),
        ("{{ a }}", {"a": pt.dscalar()}, TypeError, "symbolic"),
        ("{{ a }}", {"a": [pt.constant(1.0)]}, TypeError, "symbolic"),
        ("{{ a }}", {"a": 1j}, TypeError, "'a' must be a real number"),
        ("{{ a }}", {"a": np.ma.masked_equal([1, 2], 1)}, TypeError, "'a' must be a real number"),
        ("\n\n{{ a[5] }}", {"a": [1.0]}, ValueError, "job, line 3: .* no element 5"),
        ("{{ a * 2 }}", {"a": "1.5"}, ValueError, "'1.5' is text"),
        ("{{ a * 2 }}", {"a": np.array(["1.5"])}, ValueError, "'1.5' is text"),
        ("{% if a == 'x' %}{% endif %}", {"a": np.array(["x", "x"])}, ValueError, "holds an array"),
        ("{{ a | field(3) }}", {"a": 1e-20}, ValueError, "does not fit"),
        ("{{ a | field(9) }}", {"a": [1.0]}, ValueError, "takes one value"),
        ("{{ [a, a.typo] }}", {"a": 1.0}, ValueError, "no attribute 'typo'"),
    ],
)
def test_program_does_not_run_on_invalid_values(source, arguments, error_type, message):
    write_files({"job": source})
    marker_path = Path("marker").absolute()
    simulator = create_simulator({"job": "job"}, ["touch", marker_path])
    with pytest.raises(error_type, match=message):
        simulator(**arguments)
    assert not marker_path.exists()


def test_interpreter_keeps_its_virtual_environment():
    create_simulator(
        {}, [sys.executable, "-c", f"import sys; assert sys.prefix == {sys.prefix!r}"]
    )()
