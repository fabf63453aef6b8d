"""A small sample of a black box's calls, which a resumed run repeats to verify the simulator."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bmc_pymc.core.repeatability import compute_magnitude, outputs_repeat
from bmc_pymc.simulators.black_box import CachingRunner, Dispatcher, Task

type Arrays = dict[str, np.ndarray]

# The number of randomly selected calls that are stored. If a change to the simulator affects a
# quarter of its calls, these probes all miss the change with a probability of 1%.
_RANDOM_PROBE_COUNT = 16
_ARGUMENT_PREFIX = "argument "


class CallProbes:
    """The calls with each function's extreme arguments, and a uniform sample of all calls.

    Each probe has a name, and holds the call with the lowest score under that name so far.
    """

    def __init__(self, runners: Sequence[CachingRunner], stored: Mapping[str, Arrays]) -> None:
        self._runners = runners
        self._probes = dict(stored)
        self._scores = {name: float(probe["score"]) for name, probe in stored.items()}
        self._function_indices: dict[int, int] = {}
        for group in (group for runner in runners for group in runner.call_groups):
            self._function_indices.setdefault(id(group.function), len(self._function_indices))

    def offer_call(
        self, runner_index: int, task: Task, key: bytes, output: np.ndarray
    ) -> dict[str, Arrays]:
        """Store a call whose hash is `key` in each probe where its score is the lowest so far.

        Return the updated probes by name.
        """
        group_index, arguments = task
        scores = self._compute_scores(runner_index, task, key)
        lower = {name: score for name, score in scores if score < self._scores.get(name, np.inf)}
        # A failed call is not stored, because the same simulator may not fail again.
        if not lower or not np.isfinite(output).all():
            return {}
        call = {_ARGUMENT_PREFIX + name: np.array(value) for name, value in arguments.items()}
        call |= {"runner": np.array(runner_index), "site": np.array(group_index), "output": output}
        replaced = {name: call | {"score": np.array(score)} for name, score in lower.items()}
        self._probes |= replaced
        self._scores |= lower
        return replaced

    def _compute_scores(
        self, runner_index: int, task: Task, key: bytes
    ) -> Iterator[tuple[str, float]]:
        group_index, arguments = task
        function = self._runners[runner_index].call_groups[group_index].function
        function_index = self._function_indices[id(function)]
        # The call with the lowest hash is a uniform sample, without any random state. The first
        # byte selects the probe, and the next six are a score that a float holds exactly.
        yield f"random {key[0] % _RANDOM_PROBE_COUNT}", float(int.from_bytes(key[1:7]))
        for name, value in arguments.items():
            low, high = (value.min(), value.max()) if value.ndim else (value, value)
            yield f"lowest {name} {function_index}", low
            yield f"highest {name} {function_index}", -high

    def are_reproduced(self, dispatch: Dispatcher) -> bool:
        """Repeat every probe through `dispatch`, and return whether all outputs are the same."""
        for runner_index, runner in enumerate(self._runners):
            probes = [probe for probe in self._probes.values() if probe["runner"] == runner_index]
            if not probes:
                continue
            outputs = list(dispatch(runner.call_groups, [_build_task(probe) for probe in probes]))
            # The median, because outputs at extreme arguments can be orders of magnitude off.
            magnitude = float(np.median([compute_magnitude(probe["output"]) for probe in probes]))
            for probe, output in zip(probes, outputs, strict=True):
                if not outputs_repeat(probe["output"], output, magnitude):
                    return False
        return True


def _build_task(probe: Arrays) -> Task:
    arguments = {
        name.removeprefix(_ARGUMENT_PREFIX): value[()]
        for name, value in probe.items()
        if name.startswith(_ARGUMENT_PREFIX)
    }
    return int(probe["site"]), arguments
