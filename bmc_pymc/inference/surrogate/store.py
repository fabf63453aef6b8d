"""`CallStore`: the checkpoint of a budgeted fit, which holds every call as soon as it ends."""

import json
from collections.abc import Mapping
from os import PathLike

import numpy as np

from bmc_pymc.core.database import Database, FileFormat
from bmc_pymc.core.errors import warn_user

FORMAT = FileFormat(
    description="checkpoint of a fit with max_calls",
    owner_description="run",
    application_id=b"bmcB",
    version=2,  # `Database` reserves version 1 for files without checksums.
    tables={
        "fit": "facts TEXT NOT NULL",
        "runs": "inputs BLOB PRIMARY KEY",
        "calls": "key BLOB PRIMARY KEY, result BLOB NOT NULL",
    },
)


class CallStore:
    """The results of calls by key, and the inputs of the runs that they belong to.

    Parameters
    ----------
    path
        The file. With None, nothing outlasts this object.
    identity
        The parts of the model that an existing file must match, by name.
    seed
        The seed that an existing file must match, or None for any.

    Attributes
    ----------
    results, stored_inputs
        All results so far, and the runs that had been started when the file was opened.
    seed, batch_size
        The settings with which the file was created.
    """

    def __init__(
        self,
        path: str | PathLike[str] | None,
        identity: Mapping[str, str],
        seed: int | None,
        batch_size: int,
    ) -> None:
        self.path = path
        self.results: dict[bytes, np.ndarray] = {}
        self.stored_inputs: list[np.ndarray] = []
        self.seed = int(np.random.default_rng().integers(2**62)) if seed is None else seed
        self.batch_size = batch_size
        self._database = None
        if path is None:
            return
        facts = {**identity, "random_seed": self.seed, "batch_size": batch_size}
        self._database = Database(path, FORMAT, lambda: (json.dumps(facts),))
        try:
            self._load_tables(self._database, {**identity, "random_seed": seed})
        except BaseException:
            self.close()
            raise

    def _load_tables(self, database: Database, expected: Mapping[str, str | int | None]) -> None:
        facts = json.loads(database.tables["fit"][0][0])
        if differences := [k for k, value in expected.items() if value not in (None, facts[k])]:
            raise self.build_mismatch_error(" and ".join(differences))
        self.seed = facts["random_seed"]
        self.batch_size = facts["batch_size"]
        self.results = {key: np.frombuffer(raw, "<f8") for key, raw in database.tables["calls"]}
        self.stored_inputs = [np.frombuffer(raw, "<f8") for (raw,) in database.tables["runs"]]
        if database.is_damaged:
            database.repair_damage()
            warn_user(
                f"the checkpoint {self.path} was damaged and has been repaired: "
                f"{len(self.results)} calls are intact"
            )

    def build_mismatch_error(self, difference: str) -> ValueError:
        return ValueError(
            f"the checkpoint {self.path} is of another run, which differs in its {difference}; "
            "give another path, or delete it to start again"
        )

    def write_inputs(self, inputs: np.ndarray) -> None:
        """Store the inputs of a run, together with the next result."""
        if self._database:
            self._database.insert_row("runs", (inputs.astype("<f8").tobytes(),))

    def write_result(self, key: bytes, result: np.ndarray) -> None:
        self.results[key] = result
        if self._database:
            self._database.insert_row("calls", (key, result.astype("<f8").tobytes()))
            self._database.commit(force_sync=True)

    def close(self) -> None:
        if self._database:
            self._database.close()
