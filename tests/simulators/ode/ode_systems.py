"""Initial value problems for the tests of `solve_ode`, and their solutions by SciPy.

Each problem is a function of its parameters, which returns the arguments of `solve_ode`.
"""

import math
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.integrate import solve_ivp

KNOTS = np.array([0.5, 1.0, 2.5, 2.6, 4.0, 7.0])
FORCING = np.array([1.0, 3.0, -1.0, 4.0, 0.0, 2.0])
TIMES = np.array([3.3, 0.0, 8.0, 1.2, 3.3, 5.1, 0.4])
ROD_CELL_COUNT = 20


def define_lotka_volterra(alpha=0.55, beta=0.028, gamma=0.8, delta=0.024, hare=34.0, lynx=5.9):
    def compute_rates(t, y):
        return [(alpha - beta * y[1]) * y[0], (delta * y[0] - gamma) * y[1]]

    return {"rhs": compute_rates, "initial_state": [hare, lynx], "times": 2.5 * TIMES}


def define_robertson(k1=0.04, k2=3e7, k3=1e4):
    def compute_rates(t, y):
        rates = np.zeros(3)
        rates[0] = -k1 * y[0] + k3 * y[1] * y[2]
        rates[2] = k2 * y[1] ** 2
        rates[1] = -rates[0] - rates[2]
        return rates

    return {"rhs": compute_rates, "initial_state": [1, 0, 0], "times": np.logspace(-3, 6, 10)}


def define_van_der_pol(mu=1000.0, position=2.0):
    def compute_rates(t, y):
        return np.array([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    return {"rhs": compute_rates, "initial_state": [position, 0], "times": np.arange(5) * 500.0}


def define_stiff_tracking(rate=1e5, frequency=1.3):
    """The state follows a slow input, so the implicit steps are long."""
    return {
        "rhs": lambda t, y: rate * (np.cos(frequency * t) - y),
        "initial_state": [0.0],
        "times": TIMES,
    }


def define_compartments(absorption=1.5, elimination=0.1, inflow=0.3, exchange=2.0):
    """A linear system with constant coefficients, which takes Taylor steps."""

    def compute_rates(t, y):
        matrix = np.array([[-absorption, 0, 0], [absorption, -elimination, exchange], [0, -1, 0]])
        return matrix @ y + np.array([0, inflow, 0])

    jumps = ([9.0], [[4.0, 0, 0]])
    return {"rhs": compute_rates, "initial_state": [4, 0, 0], "times": 3 * TIMES, "jumps": jumps}


def define_stiff_compartments(absorption=1e6, elimination=0.1):
    def compute_rates(t, y):
        return [1 - absorption * y[0], absorption * y[0] - elimination * y[1]]

    return {"rhs": compute_rates, "initial_state": [4, 0], "times": 3 * TIMES}


def define_rod(diffusivity=0.7, temperature=2.0):
    """A system that is too large for a fused step, with a banded Jacobian."""

    def compute_rates(t, y):
        padded = np.concatenate([[temperature], y, y[-1:]])
        return diffusivity * ROD_CELL_COUNT**2 * np.diff(padded, 2) - np.maximum(y, 0) ** 1.5

    return {"rhs": compute_rates, "initial_state": np.zeros(ROD_CELL_COUNT), "times": TIMES / 8}


def define_forced(rate=0.8, gain=1.5):
    def compute_rates(t, y):
        return [y[1], gain * np.interp(t, KNOTS, FORCING) - y[0] - rate * y[1]]

    return {"rhs": compute_rates, "initial_state": [0, 0], "times": TIMES, "stops": KNOTS}


def define_uncertain_table(peak=3.0, delay=0.3, middle=2.0):
    def compute_rate(t, y):
        inflow = np.interp(t - delay, [1.0, middle, 4.0], [0.0, peak, 1.0])
        return inflow - np.interp(y[0], [0.0, 1.0, 5.0], [0.0, 0.3, peak])

    stops = delay + np.array([1.0, 0.0, 4.0]) + np.array([0.0, 1.0, 0.0]) * middle
    return {"rhs": compute_rate, "initial_state": [0.0], "times": TIMES, "stops": stops}


def define_uncertain_step_times(first=1.7, second=4.4, delay=0.3):
    """Two inputs step at repeated knots that are parameters, and one of them is delayed."""

    def compute_rate(t, y):
        direct = np.interp(t, [0.0, first, first, 9.0], [1.0, 2.0, 0.0, 0.5])
        delayed = np.interp(t - delay, [second, second], [0.0, 3.0])
        return direct + delayed - 0.4 * y

    stops = [first, second + delay]
    return {"rhs": compute_rate, "initial_state": [0.0], "times": TIMES, "stops": stops}


def define_threshold_on_sawtooth(threshold=0.9):
    """The input crosses the threshold on a ramp, and then in both directions at repeated knots."""

    def compute_rate(t, y):
        level = np.interp(t, [0, 4, 4, 6, 6], [0, 1, 0, 0.5, 2])
        return np.where(level > threshold, 1.0, 0.0) - 0.4 * y

    stops = [4 * threshold, 4, 6]
    return {"rhs": compute_rate, "initial_state": [0.0], "times": TIMES, "stops": stops}


def define_dosed(absorption=1.5, saturation=2.0, hill=1.4, fraction=0.7, lag=0.6):
    def compute_rates(t, y):
        elimination = y[1] ** hill / (saturation**hill + y[1] ** hill)
        return [-absorption * y[0], absorption * y[0] - elimination]

    jumps = ([4.0, lag, 3.3, 4.0], [[2 * fraction, 0], [5 * fraction, 0], [0, 1.0], [1.0, 0]])
    return {"rhs": compute_rates, "initial_state": [0, 0], "times": TIMES, "jumps": jumps}


def define_infusion(rate=0.5, start=2.0, duration=0.01):
    def compute_rate(t, y):
        return np.where((t > start) & (t < start + duration), 1 / duration, 0.0) - rate * y

    stops = [start, start + duration]
    return {"rhs": compute_rate, "initial_state": [0.0], "times": TIMES, "stops": stops}


def define_threshold(rate=0.7, threshold=2.0):
    def compute_rate(t, y):
        if y[0] < threshold:
            return 1 + rate * math.sqrt(y[0])
        return 4 - rate * y[0]

    return {"rhs": compute_rate, "initial_state": [0.1], "times": TIMES}


def define_shifted_times(rate=0.4, start=-0.5, stretch=1.1):
    return {
        "rhs": lambda t, y: np.sin(t) - rate * y,
        "initial_state": [1.0],
        "times": stretch * TIMES,
        "initial_time": start,
    }


def define_equilibrium(production=6.0, rate=48.0):
    """The slope is exactly zero until the jump, so the state's error does not limit the steps."""
    return {
        "rhs": lambda t, y: production - rate * y,
        "initial_state": [production / rate],
        "times": np.array([100.0, 500.01, 500.03]),
        "jumps": ([500.0], [[1.0]]),
    }


# The problems whose reference solution comes from LSODA: those that are stiff, or whose state must
# stay positive. LSODA can stall at a discontinuity, so the others use DOP853.
LSODA_PROBLEMS = [
    define_robertson,
    define_van_der_pol,
    define_stiff_tracking,
    define_stiff_compartments,
    define_rod,
    define_dosed,
    define_equilibrium,
]
PROBLEMS = [value for name, value in list(globals().items()) if name.startswith("define_")]


def call_between(rhs, earliest, latest, t, y):
    return rhs(min(max(t, earliest), latest), y)


def solve_with_scipy(method, rhs, initial_state, times, initial_time=0.0, jumps=((), ()), stops=()):
    """Return a reference solution, from one solve between each pair of jumps or `stops`."""
    state = np.array(initial_state, dtype=float)
    solution = np.empty((len(state), len(times)))
    solution[:, times == initial_time] = state[:, None]
    for start, end in pairwise(np.unique([initial_time, *jumps[0], *stops, times.max()])):
        # A branch in time must take its value from inside the interval, even at the ends.
        inner_rhs = partial(call_between, rhs, np.nextafter(start, end), np.nextafter(end, start))
        result = solve_ivp(
            inner_rhs, (start, end), state, method, dense_output=True, rtol=1e-12, atol=1e-15
        )
        assert result.success
        if (is_inside := (start < times) & (times < end)).any():
            solution[:, is_inside] = result.sol(times[is_inside])
        state = result.y[:, -1]
        for time, increment in zip(*jumps, strict=True):
            state = state + np.array(increment) * (time == end)
        solution[:, times == end] = state[:, None]
    return solution
