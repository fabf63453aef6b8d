"""`ExternalSimulator` on CalculiX, against the closed form of a cantilever's deflection."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import skip_or_fail
from external_programs import temporary_root  # noqa: F401

import bmc_pymc as bmc

LENGTH = 1.0
WIDTH = 0.01
HEIGHT = 0.02
# Beam theory omits shear, which adds 0.6 * (HEIGHT / LENGTH) ** 2, or 2.4e-4, of the deflection.
RELATIVE_TOLERANCE = 3e-4
MESH = """\
*NODE, NSET=NALL
1, 0, 0, 0
2, 0.25, 0, 0
3, 0.5, 0, 0
4, 0.75, 0, 0
5, 1, 0, 0
*ELEMENT, TYPE=B32R, ELSET=EALL
1, 1, 2, 3
2, 3, 4, 5
*NSET, NSET=TIP
5
"""
DECK = """\
** A cantilever at 20 °C
*INCLUDE, INPUT=mesh/beam.msh
*MATERIAL, NAME=STEEL
*ELASTIC
{{ [modulus, 0.0] | join(", ") }}
*BEAM SECTION, ELSET=EALL, MATERIAL=STEEL, SECTION=RECT
0.01, 0.02
0, 0, 1
*BOUNDARY
1, 1, 6
{% for value in force -%}
*STEP
*STATIC
*CLOAD
5, 2, {{ value }}
*NODE PRINT, NSET=TIP
U
*END STEP
{% endfor -%}
"""


def compute_deflection(force, modulus):
    second_moment = WIDTH * HEIGHT**3 / 12
    return force * LENGTH**3 / (3 * modulus * second_moment)


def read_deflections(directory):
    """Return the y displacement of node 5, the tip, in each load step."""
    rows = re.findall(r"^ +5 .*", (directory / "job.dat").read_text(), re.MULTILINE)
    return [float(row.split()[2]) for row in rows]


@pytest.fixture
def cantilever():
    if not shutil.which("ccx"):
        skip_or_fail("CalculiX")
    Path("beam.msh").write_text(MESH)
    Path("beam.inp").write_text(DECK, encoding="latin-1", newline="\r\n")
    templates = {"job.inp": "beam.inp", "mesh/beam.msh": "beam.msh"}
    return bmc.ExternalSimulator(["ccx", "job"], templates, read_deflections, timeout=60)


def test_design_matches_beam_theory(cantilever):
    forces = np.array([1.0, -2.5, 10.0])
    ranges = {"modulus": (7e10, 2.1e11)}
    runs = bmc.run_design(cantilever, ranges, 5, x={"force": forces}, progressbar=False)
    expected = compute_deflection(forces, runs["inputs"].values)
    np.testing.assert_allclose(runs["outputs"], expected, rtol=RELATIVE_TOLERANCE)


def test_numbers_longer_than_a_field_are_read_correctly(cantilever):
    # CalculiX reads 20 characters of a number. Truncated to that length, the first force would lose
    # part of its exponent, and the second would be a syntax error.
    forces = np.array([1.234567890123456e-05, 1.2345678901234568e-05])
    modulus = 2.123456789012345e16
    assert min(len(str(value)) for value in [*forces, modulus]) > 20
    deflections = cantilever(force=forces, modulus=modulus)
    expected = compute_deflection(forces, modulus)
    np.testing.assert_allclose(deflections, expected, rtol=RELATIVE_TOLERANCE)


def test_rejected_deck_is_a_failed_run(cantilever):
    with pytest.raises(bmc.SimulatorError, match=r"(?s)ccx exited with status 201.*\*ERROR"):
        cantilever(force=[1.0], modulus=-1.0)
    (deck_path,) = cantilever.failure_directory.glob("*/job.inp")
    assert b"\r\n-1.0, 0.0\r\n" in deck_path.read_bytes()
