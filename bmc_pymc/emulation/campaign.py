"""`run_design`: run a simulator over a Latin hypercube, and collect its outputs."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import closing, nullcontext
from os import PathLike

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from tqdm import tqdm

from bmc_pymc.core.errors import SimulatorError, format_assignments, warn_user
from bmc_pymc.core.external_digest import get_source_digest
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.emulation.design import Design
from bmc_pymc.emulation.dispatch import execute_runs
from bmc_pymc.emulation.runs import Outcome, RunFunction, bind_simulator
from bmc_pymc.emulation.store import RunStore

# This many failures without a success suggest a fault in the simulator, not in the inputs.
_EARLY_FAILURE_COUNT = 10
# The number of attempts to repeat a stored run. One failure can be transient, such as a lost node
# or license server.
_REPEAT_ATTEMPT_COUNT = 2


def run_design(
    simulator: Callable[..., ArrayLike | Mapping[str, float]],
    ranges: Mapping[str, tuple[float, float]],
    n: int,
    *,
    x: Mapping[str, ArrayLike] | None = None,
    executor: Executor | None = None,
    store: str | PathLike[str] | None = None,
    verify_simulator: bool = True,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Run a simulator at the points of a Latin hypercube.

    The result is the training data for `Emulator.fit`. A Latin hypercube [1]_ divides each range
    into `n` equal intervals, and places one run in each. A run fails if it raises an exception,
    returns NaN or returns the wrong shape. An infinite output is a value, and keeps its sign.

    Parameters
    ----------
    simulator : callable
        Receives the inputs by name, as floats. With `x`, it returns one value for each grid
        point, and receives the grid if it has a parameter of that name. Without `x`, it returns
        a scalar or a 1-D array.
    ranges : dict of str to (float, float)
        The lowest and highest value of each input. The inputs ``c[0]``, ``c[1]`` and so on reach
        a simulator that has the argument ``c`` as one array.
    n : int
        The number of runs, including those that are already in `store`.
    x : dict, optional
        The name and the points of the output grid, such as ``{"time": grid}``. If the points are
        strings, `simulator` may return a dict or a Series with those keys.
    executor : concurrent.futures.Executor, optional
        Executes the runs in parallel. The result does not depend on it.
    store : str or os.PathLike, optional
        A file that records each run as it finishes. Repeating the call executes only the runs
        that are missing from it. With a larger `n`, it keeps every stored run and adds runs in
        the gaps between them.
    verify_simulator : bool, default True
        Whether to repeat one stored run, and refuse a `store` whose output `simulator` does not
        reproduce. Pass False for a stochastic simulator.
    random_seed : int or numpy.random.Generator, optional
        The seed of the design. With None, an existing `store` keeps its design.
    progressbar : bool, default True
        Whether to show a progress bar.

    Returns
    -------
    xarray.Dataset
        `inputs` over (run, input), `outputs` over `run` and the grid, and `failed` and `reason`
        over `run`. The outputs of a failed run are NaN.

    Raises
    ------
    SimulatorError
        If every run fails.
    TypeError
        If `executor` is not an Executor, or `simulator` cannot be sent to its workers.
    ValueError
        If an argument is invalid, or `store` is in use or belongs to another design or simulator.

    Warns
    -----
    UserWarning
        If some runs fail. Also if a campaign without a `store` is interrupted, in which case the
        finished runs are returned.

    See Also
    --------
    Emulator.fit : Fit an emulator to the result.

    References
    ----------
    .. [1] McKay, M. D., Beckman, R. J. and Conover, W. J. (1979). A comparison of three methods
       for selecting values of input variables in the analysis of output from a computer code.
       Technometrics 21, 239-245.

    Examples
    --------
    >>> def decay(time, height, rate):
    ...     return height * np.exp(-rate * time)
    >>> ranges = {"height": (1, 9), "rate": (0, 2)}
    >>> runs = bmc.run_design(decay, ranges, 50, x={"time": np.arange(10.0)}, progressbar=False)
    >>> runs["outputs"].shape
    (50, 10)

    The second call below adds 10 runs to the 20 in the store.

    >>> options = {"x": {"time": np.arange(10.0)}, "store": "decay.db", "progressbar": False}
    >>> first = bmc.run_design(decay, ranges, 20, **options)
    >>> extended = bmc.run_design(decay, ranges, 30, **options)
    >>> extended.isel(run=slice(20)).equals(first)
    True
    """
    design = Design.from_arguments(ranges, n, x, random_seed)
    run_function = bind_simulator(simulator, list(design.ranges), design.x)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as Dask's "
            f"client.get_executor(), not {type(executor).__name__}"
        )
    run_store = None if store is None else RunStore(store, design)
    with closing(run_store) if run_store else nullcontext():
        if run_store:
            if source_digest := get_source_digest(simulator):
                run_store.verify_source_digest(source_digest, allow_change=not verify_simulator)
            if verify_simulator:
                _require_same_simulator(run_store, design, run_function, executor)
            run_store.repair_damage()
            run_store.extend_design()
        campaign = _Campaign(design, run_store)
        try:
            campaign.execute_missing_runs(run_function, executor, progressbar)
        except (Exception, KeyboardInterrupt) as error:
            count_text = f"{len(campaign.outcomes)} of {n} runs"
            if run_store:
                error.add_note(f"{count_text} are in {run_store.path}; repeat the call to resume.")
            if run_store or not campaign.has_successful_run:
                raise
            warn_user(
                f"the campaign was stopped by {error!r}, and the result holds only the "
                f"{count_text} that had finished. With store=, a campaign can be resumed"
            )
        return campaign.build_result()


def _require_same_simulator(
    store: RunStore, design: Design, run_function: RunFunction, executor: Executor | None
) -> None:
    """Repeat a stored run and compare the outputs. The store is not modified."""
    stored_outputs = {
        index: output for index, (output, _, _) in store.outcomes.items() if output is not None
    }
    if not stored_outputs:
        return
    # Repeat the run with the largest output: two simulators could agree on an output near zero.
    indices = {
        max(stored_outputs, key=lambda index: np.abs(_zero_infinities(stored_outputs[index])).max())
    }
    if not store.has_checksums:
        # Damage can overwrite stored outputs with zeros, so also repeat the run that has the
        # most zeros.
        zero_counts = {
            index: np.count_nonzero(output == 0) for index, output in stored_outputs.items()
        }
        if len(set(zero_counts.values())) > 1:
            indices.add(max(zero_counts, key=zero_counts.__getitem__))
    for index in indices:
        output, reason, _ = _repeat_run(run_function, store.points, index, executor)
        if output is None:
            raise ValueError(
                f"the simulator cannot be verified against {store.path}: run {index} succeeded "
                f"there, but now failed {_REPEAT_ATTEMPT_COUNT} times with: {reason}. The store is "
                "unchanged. Fix the failure, or pass verify_simulator=False to reuse its runs"
            )
        if not _matches_stored_output(output, index, stored_outputs, design):
            alternative = "" if store.has_checksums else ", or is damaged"
            raise ValueError(
                f"{store.path} holds the runs of another simulator{alternative}: repeating run "
                f"{index} gave a different output. Give another path, or pass "
                "verify_simulator=False if the simulator is random"
            )


def _matches_stored_output(
    output: np.ndarray, index: int, stored_outputs: dict[int, np.ndarray], design: Design
) -> bool:
    """Return whether `output` equals the stored output of the run `index`, within tolerance."""
    expected = stored_outputs[index]
    for is_infinite in (np.isposinf, np.isneginf):
        if not np.array_equal(is_infinite(output), is_infinite(expected)):
            return False
    expected = _zero_infinities(expected)
    output = _zero_infinities(output)
    has_numeric_grid = any(grid.dtype.kind != "U" for grid in design.x.values())
    if has_numeric_grid or output.shape != expected.shape:
        return outputs_repeat(expected, output)
    # Features can have different units, so each is scaled by its own magnitude.
    comparable = [other for other in stored_outputs.values() if other.shape == expected.shape]
    magnitudes = np.abs(_zero_infinities(np.array(comparable))).max(axis=0)
    scales = np.where(magnitudes > 0, magnitudes, 1.0)
    return outputs_repeat(expected / scales, output / scales, magnitude=1.0)


def _zero_infinities(output: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(output), 0.0, output)


def _repeat_run(
    run_function: RunFunction, points: np.ndarray, index: int, executor: Executor | None
) -> Outcome:
    """Return the first successful outcome of the run `index`, or its last failure."""
    outcomes: dict[int, Outcome] = {}
    for _ in range(_REPEAT_ATTEMPT_COUNT):
        execute_runs(run_function, points, [index], executor, outcomes.__setitem__)
        if outcomes[index][0] is not None:
            break
    return outcomes[index]


class _Campaign:
    """The outcomes of a design's runs, which are also written to `store` if there is one."""

    def __init__(self, design: Design, store: RunStore | None) -> None:
        self._design = design
        self._store = store
        self._points = store.points if store else design.draw_points()
        stored_outcomes = store.outcomes if store else {}
        self.outcomes = {
            index: outcome for index, outcome in stored_outcomes.items() if index < design.run_count
        }
        self._failure_reasons = {
            index: reason for index, (_, reason, _) in self.outcomes.items() if reason
        }
        if store and self._failure_reasons and not self.has_successful_run:
            # Without a successful run, the stored failures cannot be attributed to this simulator.
            store.delete_runs()
            self.outcomes.clear()
            self._failure_reasons.clear()

    @property
    def has_successful_run(self) -> bool:
        return len(self.outcomes) > len(self._failure_reasons)

    def execute_missing_runs(
        self, run_function: RunFunction, executor: Executor | None, progressbar: bool
    ) -> None:
        """Execute and record every run that has no outcome yet."""
        run_count = self._design.run_count
        missing_indices = [index for index in range(run_count) if index not in self.outcomes]
        with tqdm(
            desc="Running",
            total=run_count,
            initial=len(self.outcomes),
            unit="run",
            disable=not progressbar,
        ) as progress:

            def record_progress(index: int, outcome: Outcome) -> None:
                self._record_outcome(index, outcome)
                if index in self._failure_reasons:
                    progress.set_postfix(failed=len(self._failure_reasons), refresh=False)
                progress.update()

            execute_runs(run_function, self._points, missing_indices, executor, record_progress)

    def _record_outcome(self, index: int, outcome: Outcome) -> None:
        if self._store:
            self._store.write_outcome(index, outcome)
        self.outcomes[index] = outcome
        _, reason, _ = outcome
        if not reason:
            return
        self._failure_reasons[index] = reason
        failure_count = len(self._failure_reasons)
        has_reached_warning_count = failure_count == _EARLY_FAILURE_COUNT < self._design.run_count
        if has_reached_warning_count and not self.has_successful_run:
            warn_user(
                f"the first {_EARLY_FAILURE_COUNT} runs to end have all failed. "
                f"{self._describe_first_failure()}"
            )

    def build_result(self) -> xr.Dataset:
        """Return the dataset of `run_design`. Warn of failed runs, or raise if all failed."""
        indices = sorted(self.outcomes)
        if not self.has_successful_run:
            raise SimulatorError(
                f"all {len(indices)} runs failed. {self._describe_first_failure()}"
            )
        shape = self._enforce_common_shape(indices)
        if self._failure_reasons:
            warn_user(
                f"{len(self._failure_reasons)} of {len(indices)} runs failed; the result's "
                f"`reason` says why. {self._describe_first_failure()}"
            )
        outputs, reasons, _ = zip(*(self.outcomes[index] for index in indices), strict=True)
        values = [np.full(shape, np.nan) if output is None else output for output in outputs]
        point_dims = list(self._design.x) or ["point"] * len(shape)
        return xr.Dataset(
            {
                "inputs": (("run", "input"), self._points[indices]),
                "outputs": (("run", *point_dims), np.array(values)),
                "failed": ("run", [bool(reason) for reason in reasons]),
                "reason": ("run", np.array(reasons, object)),
            },
            {"run": indices, "input": list(self._design.ranges), **self._design.x},
        )

    def _enforce_common_shape(self, indices: list[int]) -> tuple[int, ...]:
        """Return the most common output shape, and record runs of any other shape as failed."""
        outputs = {index: self.outcomes[index][0] for index in indices}
        shapes = {index: output.shape for index, output in outputs.items() if output is not None}
        ((common_shape, _),) = Counter(shapes.values()).most_common(1)
        for index, shape in shapes.items():
            if shape != common_shape:
                _, _, seconds = self.outcomes[index]
                reason = f"returned shape {shape}, where other runs returned {common_shape}"
                self._record_outcome(index, (None, reason, seconds))
        return common_shape

    def _describe_first_failure(self) -> str:
        index = min(self._failure_reasons)
        values = dict(zip(self._design.ranges, self._points[index], strict=True))
        return f"Run {index}, with {format_assignments(values)}: {self._failure_reasons[index]}"
