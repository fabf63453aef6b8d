"""`find_root` on plain numbers, on a tape and in a PyTensor graph, against closed forms."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.special import lambertw
from tape_functions import X, assert_tape_matches_numpy, record_tape

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.backend.tape.builder import UnsupportedTapeError
from bmc_pymc.simulators.tracer import Recording, Tracer, as_tensor

SATURATION_CURRENT = 1e-9
THERMAL_VOLTAGE = 0.045


def solve_diode(voltage, resistance):
    def compute_residual(current):
        diode_voltage = voltage - resistance * current
        return SATURATION_CURRENT * np.expm1(diode_voltage / THERMAL_VOLTAGE) - current

    return bmc.find_root(compute_residual, 0, voltage / resistance)


def compute_diode_current(voltage, resistance):
    """Return the closed form of `solve_diode`."""
    scale = THERMAL_VOLTAGE / resistance
    offset = SATURATION_CURRENT / scale
    argument = offset * np.exp(voltage / THERMAL_VOLTAGE + offset)
    return scale * lambertw(argument).real - SATURATION_CURRENT


def solve_where_possible(x, k):
    """Return sqrt(k x - 1), or 0 on the rows that have no root."""
    return np.where(k * x > 1, bmc.find_root(lambda y: y**2 + 1 - k * x, 0, 10), 0)


def map_to_yield_surface(x, k):
    """Return the plastic strain after each increment of a return mapping with Voce hardening."""
    plastic_strains = np.zeros(len(x) + 1)
    for i, strain in enumerate(np.cumsum(x)):

        def compute_overstress(plastic_strain, strain=strain):
            return strain - plastic_strain - (3 - 1.2 * np.exp(-k * plastic_strain))

        root = bmc.find_root(compute_overstress, plastic_strains[i], strain)
        is_yielding = compute_overstress(plastic_strains[i]) > 0
        plastic_strains[i + 1] = np.where(is_yielding, root, plastic_strains[i])
    return plastic_strains


# Each equation, and its root between -1 and 2 at k = 1.
EDGE_CASES = {
    "no sign change": (lambda y, k: y**2 + k, np.nan),
    "pole": (lambda y, k: 1 / (y - 0.3 * k), np.nan),
    "jump": (lambda y, k: np.sign(y - 0.3 * k) + 0.5, np.nan),
    "NaN at a bound": (lambda y, k: np.sqrt(y) - k, np.nan),
    "NaN inside": (lambda y, k: np.where(np.abs(y - 0.5) < k, np.nan, y), np.nan),
    "root at a bound": (lambda y, k: y + k, -1),
    "root at zero": (lambda y, k: np.sin(k * y), 0),
    "tiny root": (lambda y, k: y - 1e-30 * k, 1e-30),
    "infinite at a bound": (lambda y, k: np.exp(1e3 * y) - 2 * k, np.log(2) / 1e3),
}


def test_plain_roots_match_the_closed_form():
    np.testing.assert_allclose(solve_diode(X, 10.0), compute_diode_current(X, 10.0), rtol=1e-12)
    assert solve_diode(0.8, 10.0) == pytest.approx(compute_diode_current(0.8, 10.0), rel=1e-12)
    assert isinstance(solve_diode(0.8, 10.0), np.float64)


def test_bounds_may_be_lists_or_integer_arrays():
    for lower in ([1, 1], np.array([1, 1])):
        roots = bmc.find_root(lambda y: y**-2 - 0.5, lower, (2, 3))
        np.testing.assert_allclose(roots, [np.sqrt(2)] * 2, rtol=1e-14)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_has_the_same_result_in_each_solver(name):
    residual, expected = EDGE_CASES[name]

    def solve_equation(x, k):
        return bmc.find_root(lambda y: residual(y, k), -1, 2)

    (tape_root,) = evaluate_graphs([record_tape(solve_equation).build_graph(pt.ones(1))])
    roots = [*tape_root, solve_equation(X, 1.0), *solve_equation(X, np.ones(2))]
    np.testing.assert_allclose(roots, expected, rtol=1e-12, atol=1e-99)


@pytest.mark.parametrize("function", [solve_diode, solve_where_possible, map_to_yield_surface])
def test_tape_has_exact_values_and_gradients(function):
    assert_tape_matches_numpy(function, [0.3, 1.1, 9.0])


def test_coupled_equations_are_not_recorded():
    with pytest.raises(UnsupportedTapeError, match="several unknowns"):
        record_tape(lambda x, k: bmc.find_root(lambda y: y + y[0] - k * x, 0 * x, 9))


@pytest.mark.broad
def test_graph_has_exact_values_and_gradients():
    x = pt.dvector()
    k = pt.dscalar()
    with Recording() as recording:
        roots = as_tensor(solve_where_possible(Tracer(x, recording), Tracer(k, recording)))
    function = NativeFunction({k: (), x: X.shape}, [roots.sum()], gradient_input_count=1)
    ((total, slope),) = function(np.array([1.1, *X]))
    solvable_x = X[1.1 * X > 1]
    expected_roots = np.sqrt(1.1 * solvable_x - 1)
    assert total == pytest.approx(expected_roots.sum(), rel=1e-12)
    assert slope == pytest.approx((solvable_x / (2 * expected_roots)).sum(), rel=1e-10)
