"""`store=`: a design and its finished runs, in an SQLite file that survives a kill."""

import json
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from bmc_pymc.core.database import Database, FileFormat, Row
from bmc_pymc.core.errors import warn_user
from bmc_pymc.emulation.design import Design
from bmc_pymc.emulation.runs import Outcome

FORMAT = FileFormat(
    description="store of runs",
    owner_description="campaign",
    application_id=b"bmcR",
    version=2,
    tables={
        "design": "facts TEXT NOT NULL, points BLOB NOT NULL",
        "runs": "run INTEGER PRIMARY KEY, output BLOB, ndim INTEGER, reason TEXT NOT NULL, "
        "seconds REAL",
    },
)
# A run that takes longer than this is synced to disk at once, at negligible relative cost.
_SLOW_RUN_SECONDS = 0.5
# The metadata key, in a store that was extended, of the number of runs in its Latin hypercube.
_HYPERCUBE_SIZE_KEY = "hypercube_n"


class RunStore:
    """The store of `design` at `path`. A design without a seed matches any stored seed.

    The stored points are a Latin hypercube, followed by any points that were added later. `design`
    may have any run count that is at least the size of the hypercube.

    Attributes
    ----------
    points
        All the stored inputs. Those of an existing file are never drawn again.
    outcomes
        The intact runs at the time of opening, by index.
    """

    def __init__(self, path: str | PathLike[str], design: Design) -> None:
        def build_design_row() -> Row:
            return _encode_design(design.build_metadata(), design.draw_points())

        self._design = design
        self._database = Database(path, FORMAT, build_design_row)
        self.path = self._database.path
        self.has_checksums = self._database.has_checksums
        try:
            self._load_tables(design)
        except BaseException:
            self._database.close()
            raise

    def _load_tables(self, design: Design) -> None:
        database = self._database
        # A file of format 1 has no checksums, so every field is validated.
        try:
            ((metadata_json, points),) = database.tables["design"]
            metadata = json.loads(metadata_json)
            differing_keys = [
                key
                for key, value in design.build_metadata().items()
                if key != "n" and value not in (None, metadata[key])
            ]
            self._metadata = metadata
            self.points = _decode_points(points, metadata)
            self.outcomes = dict(
                _decode_run(row, metadata, self.has_checksums) for row in database.tables["runs"]
            )
        except (ValueError, TypeError, LookupError) as error:
            raise database.build_damage_error(error) from error
        if differing_keys:
            raise database.build_error(
                f"is of another design, which differs in {' and '.join(differing_keys)}"
            )
        if design.run_count < (hypercube_size := _get_hypercube_size(metadata)):
            raise database.build_error(
                f"is of another design, which differs in n: its Latin hypercube has "
                f"{hypercube_size} runs, so n must be at least that, not {design.run_count}"
            )

    def extend_design(self) -> None:
        """Add points in one transaction, if the design has more runs than the store."""
        if self._design.run_count <= len(self.points):
            return
        design = replace(self._design, seed=self._metadata["random_seed"])
        changes = {"n": design.run_count, _HYPERCUBE_SIZE_KEY: _get_hypercube_size(self._metadata)}
        self._replace_design(self._metadata | changes, design.extend_points(self.points))

    def _replace_design(self, metadata: dict[str, Any], points: np.ndarray) -> None:
        design_row = _encode_design(metadata, points)
        try:
            self._database.delete_rows("design")
            self._database.insert_row("design", design_row)
            self._database.commit(force_sync=True)
        finally:
            # After an interrupt, `close` would otherwise commit the deletion alone.
            self._database.discard_pending()
        self._metadata = metadata
        self.points = points

    def repair_damage(self) -> None:
        """Remove any damaged runs from the file, with a warning."""
        if self._database.is_damaged:
            self._database.repair_damage()
            warn_user(
                f"the store {self.path} was damaged and has been repaired: {len(self.outcomes)} "
                f"of {len(self.points)} runs are intact, and the others are run again"
            )

    def verify_source_digest(self, digest: str, allow_change: bool) -> None:
        """Raise if `digest` differs from the stored one, unless `allow_change` is true.

        `digest` is the hash of an external program's command and templates. If no stored run
        succeeded, it replaces the stored digest instead.
        """
        if all(output is None for output, _, _ in self.outcomes.values()):
            self.repair_damage()
            self._replace_design(self._metadata | {"source_digest": digest}, self.points)
        elif self._metadata.get("source_digest", digest) != digest and not allow_change:
            raise ValueError(
                f"{self.path} holds the runs of another command or other templates. Give another "
                "path, or pass verify_simulator=False if the edit does not affect the stored runs"
            )

    def write_outcome(self, index: int, outcome: Outcome) -> None:
        output, reason, seconds = outcome
        output_bytes = None if output is None else output.astype("<f8").tobytes()
        ndim = None if output is None else output.ndim
        self._database.insert_row("runs", (index, output_bytes, ndim, reason, seconds))
        self._database.commit(force_sync=seconds > _SLOW_RUN_SECONDS)

    def delete_runs(self) -> None:
        """Delete the outcomes of the design's runs. Those of any later extension are kept."""
        self._database.delete_rows("runs", "run < ?", self._design.run_count)

    def close(self) -> None:
        self._database.close()


def _get_hypercube_size(metadata: dict[str, Any]) -> int:
    return int(metadata.get(_HYPERCUBE_SIZE_KEY, metadata["n"]))


def _encode_design(metadata: dict[str, Any], points: np.ndarray) -> Row:
    """Return the row of the table `design`."""
    return json.dumps(metadata), points.astype("<f8").tobytes()


def _decode_points(raw: bytes, metadata: dict[str, Any]) -> np.ndarray:
    """Return the inputs over (run, input). Raise unless they start with a Latin hypercube."""
    low, high = np.array([bounds for _, *bounds in metadata["ranges"]], float).T
    points = np.frombuffer(raw, "<f8").reshape(metadata["n"], len(low)).astype(float)
    hypercube_size = _get_hypercube_size(metadata)
    edges = np.linspace(low, high, hypercube_size + 1)
    rounding = 4 * np.spacing(np.maximum(np.abs(low), np.abs(high)))
    ordered = np.sort(points[:hypercube_size], axis=0)
    if not ((ordered >= edges[:-1] - rounding) & (ordered <= edges[1:] + rounding)).all():
        raise ValueError("the points are not a Latin hypercube over the ranges")
    return points


def _decode_run(row: Row, metadata: dict[str, Any], has_checksums: bool) -> tuple[int, Outcome]:
    """Return the index and the outcome in a row of the table `runs`."""
    index, raw, ndim, reason, seconds = row
    if not 0 <= index < metadata["n"] or (raw is None) != bool(reason):
        raise ValueError(f"the record of run {index} is invalid")
    if reason:
        return index, (None, reason, seconds)
    shape_by_ndim = {0: [], 1: [-1]}
    shape = [len(grid) for grid in metadata["x"].values()] or shape_by_ndim[ndim]
    output = np.frombuffer(raw, "<f8").reshape(shape)
    # Format 1 stores no infinite outputs, so in a file without checksums they indicate damage.
    if not has_checksums and not np.isfinite(output).all():
        raise ValueError(f"the output of run {index} is not finite")
    return index, (output, "", seconds)
