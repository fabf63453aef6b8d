"""`CheckpointFile`: the steps of a run and a black box's latest calls, in an SQLite file."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from hashlib import sha256
from os import PathLike
from typing import Literal

import numpy as np

from bmc_pymc.core.database import Database, FileFormat, Row
from bmc_pymc.core.errors import warn_user
from bmc_pymc.inference.checkpoint.call_probes import CallProbes
from bmc_pymc.inference.checkpoint.format_1 import is_format_1_step, read_search, read_step
from bmc_pymc.inference.checkpoint.log import StepLog
from bmc_pymc.inference.checkpoint.run_identity import (
    DensityProbe,
    RunIdentity,
    probe_points,
    select_probe_points,
)
from bmc_pymc.inference.checkpoint.steps import (
    SamplerStep,
    SearchStep,
    StoredStep,
    decode_value,
    encode_value,
)
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.simulators.black_box import (
    CachingRunner,
    CallGroup,
    Dispatcher,
    Task,
    serialize_arguments,
)

FORMAT = FileFormat(
    description="checkpoint",
    owner_description="run",
    application_id=b"bmcC",
    version=2,
    tables={
        "run": "facts TEXT NOT NULL",
        "steps": "number INTEGER PRIMARY KEY, arrays BLOB NOT NULL",
        "calls": "key BLOB PRIMARY KEY, step INTEGER, output BLOB NOT NULL",
        "probes": "name TEXT PRIMARY KEY, arrays BLOB NOT NULL",
    },
    legacy_signature=b"CREATE TABLE steps (number INTEGER PRIMARY KEY, arrays BLOB NOT NULL)",
)
# The minimum time between two commits. A commit for each simulator call would take longer than a
# fast simulator does.
COMMIT_INTERVAL_SECONDS = 0.25
# The distance from the mode, in posterior standard deviations, at which the log density is
# evaluated to detect a changed model.
MODE_PROBE_DISTANCE = 2.5
# The maximum number of columns of the mode's covariance factor along which it is evaluated.
MAX_PROBED_AXIS_COUNT = 10


class CheckpointFile(StepLog):
    """The log of the run with this `identity`, which survives a kill at any moment.

    Attributes
    ----------
    format_1_steps
        The steps of a file of format 1, until `migrate_steps` replaces them.
    """

    def __init__(self, path: str | PathLike[str], identity: RunIdentity) -> None:
        def build_run_row() -> Row:
            return (json.dumps(identity.build_metadata()),)

        self._database = Database(path, FORMAT, build_run_row)
        self._search_step: SearchStep | None = None
        self._sampler_steps: list[SamplerStep] = []
        self._call_counts: list[tuple[int, int]] = []
        self.format_1_steps: list[Arrays] = []
        try:
            super().__init__(self._load_tables(identity))
        except BaseException:
            self._database.close()
            raise
        self._step_count = len(self._sampler_steps)
        self._uses_stored_calls = True
        self._defers_commits = False
        self._runners: Sequence[CachingRunner] = ()
        self._last_commit_time = time.monotonic()

    def _load_tables(self, identity: RunIdentity) -> int:
        """Decode the file, and return its seed."""
        database = self._database
        tables = database.tables
        # Each step depends on all earlier ones, so those after a lost step are discarded.
        contents: dict[int, bytes] = dict(tables["steps"])
        intact_count = 0
        while intact_count + 1 in contents:
            intact_count += 1
        if intact_count < len(contents):
            database.is_damaged = True
            tables["steps"] = [row for row in tables["steps"] if 0 < row[0] <= intact_count]
        # A file of format 1 has no checksums, so any of its fields can be invalid.
        try:
            metadata = json.loads(tables["run"][0][0])
            seed = int(metadata["random_seed"])
            differences = identity.find_differences(metadata)
            self._calls = {key: np.frombuffer(raw, "<f8") for key, _, raw in tables["calls"]}
            self._decode_steps([contents[number] for number in range(1, intact_count + 1)])
        except Exception as error:
            raise database.build_damage_error(repr(error)) from error
        if differences:
            raise self._build_mismatch_error(differences)
        return seed

    def _decode_steps(self, contents: list[bytes]) -> None:
        if not contents:
            return
        if is_format_1_step(contents[0]):
            self.format_1_steps = [read_step(content) for content in contents]
            self._search_step = read_search(self.format_1_steps)
            self._call_counts = self.format_1_steps[-1]["calls"].tolist()
            return
        search = decode_value(contents[0], StoredStep[SearchStep])
        later = [decode_value(content, StoredStep[SamplerStep]) for content in contents[1:]]
        self._search_step = search.step
        self._sampler_steps = [stored.step for stored in later]
        self._call_counts = later[-1].call_counts if later else search.call_counts

    def attach_runners(self, runners: Sequence[CachingRunner], dispatcher: Dispatcher) -> None:
        database = self._database
        self._runners = runners
        probes = {
            name: decode_value(content, dict[str, np.ndarray])
            for name, content in database.tables["probes"]
        }
        self._call_probes = CallProbes(runners, probes)
        if not self._call_probes.are_reproduced(dispatcher):
            raise self._build_mismatch_error(["model"])
        if database.is_damaged:
            database.repair_damage()
            warn_user(
                f"the checkpoint {database.path} was damaged and has been repaired: its first "
                f"{len(database.tables['steps'])} steps are intact, and the others are "
                "computed again"
            )
        for runner_index, runner in enumerate(runners):
            runner.reset_cache(self._wrap_dispatcher(dispatcher, runner_index))

    def read_search_step(self) -> SearchStep | None:
        return self._search_step

    def record_search_step(self, step: SearchStep, target: ModelTarget) -> None:
        if step.record.linearization is not None:
            target = target.with_linearization(step.record.linearization)
        mode = step.record.modes[0]
        axes = MODE_PROBE_DISTANCE * mode.covariance_factor.T[:MAX_PROBED_AXIS_COUNT]
        points = mode.point + np.vstack([0 * axes[:1], axes, -axes])
        self._uses_stored_calls = False
        try:
            probe = DensityProbe.evaluate_strictly(target, points, allow_nondeterminism=False)
            if step.probe_logp is not None and not probe.matches_logp(step.probe_logp):
                probe = DensityProbe.evaluate_strictly(target, points, allow_nondeterminism=True)
                if not probe.matches_logp(step.probe_logp):
                    raise self._build_mismatch_error(["model"])
        finally:
            self._uses_stored_calls = True
        is_stored = self._search_step is not None
        self._search_step = replace(step, probe_logp=probe.logp)
        if not is_stored:
            self._write_step(1, self._search_step)
        for runner, counts in zip(self._runners, self._call_counts, strict=False):
            runner.call_count, runner.failure_count = counts

    def read_sampler_steps(self, target: ModelTarget) -> list[SamplerStep]:
        self._target = target
        for step in self._sampler_steps:
            if not probe_points(target, step.probe_points).matches_logp(step.probe_logp):
                raise self._build_mismatch_error(["model"])
        return self._sampler_steps

    def write_sampler_step(
        self,
        sampler: str,
        state: object,
        draws: Draws | None,
        retained_draws: Literal["all", "alternate", "none"],
        points: np.ndarray,
    ) -> None:
        points = select_probe_points(points)
        logp = probe_points(self._target, points).logp
        step = SamplerStep(sampler, encode_value(state), draws, retained_draws, points, logp)
        self._step_count += 1
        self._write_step(1 + self._step_count, step)
        if self._defers_commits:
            self._sampler_steps.append(step)

    @contextmanager
    def migrate_steps(self, target: ModelTarget) -> Iterator[None]:
        """Replace the steps of format 1, in one transaction, by those written in the context."""
        assert self._search_step is not None
        self._target = target
        self._defers_commits = True
        self._database.commit()
        self._database.delete_rows("steps")
        self._write_step(1, self._search_step)
        try:
            yield
        except BaseException:
            self._database.discard_pending()
            raise
        finally:
            self._defers_commits = False
        self.format_1_steps = []
        self._database.commit(force_sync=True)

    def _write_step(self, number: int, step: SearchStep | SamplerStep) -> None:
        counts = [(runner.call_count, runner.failure_count) for runner in self._runners]
        self._database.insert_row("steps", (number, encode_value(StoredStep(step, counts))))
        self._database.delete_rows("calls")
        self._commit_if_due()

    def _build_mismatch_error(self, differences: list[str]) -> ValueError:
        return ValueError(
            f"the checkpoint {self._database.path} is of another run, which differs in its "
            f"{' and '.join(differences)}; give another path, or delete it to start again"
        )

    def _wrap_dispatcher(self, dispatcher: Dispatcher, runner_index: int) -> Dispatcher:
        """Return a dispatcher that reuses stored calls, and stores new ones until the step ends."""

        def dispatch_and_record(
            call_groups: list[CallGroup], tasks: list[Task]
        ) -> Iterator[np.ndarray]:
            if not self._uses_stored_calls:
                yield from dispatcher(call_groups, tasks)
                return
            keys = [_hash_call(runner_index, task) for task in tasks]
            # A call in format 1 can lack the rows without a reading, and is then made again.
            is_stored = [
                len(self._calls.get(key, ())) == len(call_groups[index].rows)
                for key, (index, _) in zip(keys, tasks, strict=True)
            ]
            missing = [task for task, found in zip(tasks, is_stored, strict=True) if not found]
            outputs = iter(dispatcher(call_groups, missing))
            for task, key, found in zip(tasks, keys, is_stored, strict=True):
                if found:
                    yield self._calls[key]
                    continue
                output = next(outputs)
                self._record_call(runner_index, task, key, output)
                yield output
            next(outputs, None)  # Runs the dispatcher's generator to its end.

        return dispatch_and_record

    def _record_call(self, runner_index: int, task: Task, key: bytes, output: np.ndarray) -> None:
        self._database.insert_row("calls", (key, self._step_count, output.astype("<f8").tobytes()))
        for name, probe in self._call_probes.offer_call(runner_index, task, key, output).items():
            self._database.insert_row("probes", (name, encode_value(probe)))
        self._commit_if_due()

    def _commit_if_due(self) -> None:
        is_due = time.monotonic() - self._last_commit_time > COMMIT_INTERVAL_SECONDS
        if is_due and not self._defers_commits:
            self._database.commit(force_sync=True)
            self._last_commit_time = time.monotonic()

    def close(self) -> None:
        self._database.close()


def _hash_call(runner_index: int, task: Task) -> bytes:
    """Return the key of a simulator call in the table `calls`."""
    group_index, arguments = task
    prefix = f"{runner_index} {group_index} ".encode()
    return sha256(prefix + serialize_arguments(arguments)).digest()
