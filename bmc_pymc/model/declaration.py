"""The validated arguments of a factory, and the binding of its simulator to a table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bmc_pymc.declarations.censoring import Censoring
from bmc_pymc.declarations.column_type import ColumnType
from bmc_pymc.declarations.discrepancy import DiscrepancySpec
from bmc_pymc.declarations.measurements import Measurements
from bmc_pymc.declarations.noise import NoiseSpec
from bmc_pymc.declarations.outputs import Outputs
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.table import Table
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.simulators.binding import bind_simulator
from bmc_pymc.simulators.black_box import CallPlan
from bmc_pymc.simulators.constraint import Constraint
from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.input_rows import select_input_rows
from bmc_pymc.simulators.probing import ParameterValues
from bmc_pymc.simulators.row_independence import is_row_independent
from bmc_pymc.simulators.simulator import Simulator, build_experiment_functions

# A function or an emulator, a dict from experiment label to either, or a dict from observed column
# to emulator.
type SimulatorLike = (
    Callable[..., object] | Emulator | Mapping[Any, Callable[..., object] | Emulator]
)

# A probe is a set of parameter values at which the simulator is tested. Its traced graph is
# compared with a direct call at this many probes, each of which costs simulator calls.
_PROBE_COUNT = 5
# Further probes, which are tried only if the simulator fails at all of the first ones. A solver
# that works on a tenth of the prior fails at every probe in about 1 of 1,000 declarations.
_SPARE_PROBE_COUNT = 60


@dataclass(frozen=True)
class Declaration:
    """The validated arguments of `calibration_model`, without the data.

    `prior_draws` holds draws of each unknown that satisfy the constraint. `reading_magnitude` is
    the largest absolute reading, which sets the tolerance for comparing repeated calls. With
    several observed columns, `outputs` describes them, and `observed` is the stacked column.
    """

    simulator: SimulatorLike
    observed: str
    roles: Roles
    noise: NoiseSpec
    observation_model: ObservationModel
    discrepancy: DiscrepancySpec | None
    constraint: Constraint | None
    prior_draws: Mapping[str, np.ndarray]
    correlated: bool
    vectorized: bool
    centered: bool
    column_types: Mapping[str, ColumnType]
    censoring: Censoring | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    reading_magnitude: float = 0.0
    outputs: Outputs | None = None

    @property
    def observed_names(self) -> tuple[str, ...]:
        """The observed columns of the user's table."""
        return self.outputs.names if self.outputs else (self.observed,)

    @property
    def has_row_experiments(self) -> bool:
        """Whether the experiments of the stacked table are the rows of the user's table."""
        return self.outputs is not None and self.outputs.is_by_row

    def build_probes(
        self, unit_count: int, probe_count: int = _PROBE_COUNT
    ) -> list[ParameterValues]:
        """Return test arguments for the simulator: the central prior draw, then other draws.

        At the first probe all units (experiments, or else rows) have the same value. At the other
        probes, each unit takes a different draw.
        """
        draws = self.prior_draws
        draw_count = min(map(len, draws.values()), default=1)
        central_index = find_central_draw(draws)
        indices = [(central_index, np.full(unit_count, central_index))]
        for index in range(min(draw_count, probe_count - 1)):
            indices.append((index, (index + np.arange(unit_count)) % draw_count))
        per_unit_names = self.roles.per_unit_names
        return [
            {
                name: values[unit_indices if name in per_unit_names else index]
                for name, values in draws.items()
            }
            for index, unit_indices in indices
        ]

    def build_spare_probes(self, unit_count: int) -> list[ParameterValues]:
        """Return further arguments, for a simulator that fails at all those of `build_probes`."""
        return self.build_probes(unit_count, _PROBE_COUNT + _SPARE_PROBE_COUNT)[_PROBE_COUNT:]

    def is_row_by_row(self, simulator: Simulator) -> bool:
        """Return whether each row's output is independent of the other rows."""
        probe_count = _PROBE_COUNT + _SPARE_PROBE_COUNT
        central_probe, *other_probes = self.build_probes(simulator.table.unit_count, probe_count)
        return is_row_independent(simulator, central_probe, other_probes, self.reading_magnitude)


def find_central_draw(draws: Mapping[str, np.ndarray]) -> int:
    """Return the index of the draw that is nearest to the median of all parameters at once.

    The distance is the largest, over the parameters, between the draw's rank and the middle rank.
    """
    if not draws:
        return 0
    ranks = np.array([np.argsort(np.argsort(values)) for values in draws.values()])
    return int(np.abs(ranks - ranks.shape[1] / 2).max(axis=0).argmin())


def select_simulator_rows(
    declaration: Declaration, measurements: Measurements
) -> tuple[Table, np.ndarray]:
    """Return the table that the simulator runs on, and the mask of its rows that have a reading."""
    table = measurements.table.with_column_types(declaration.column_types)
    return select_input_rows(
        measurements,
        _build_untraced_simulator(declaration, table),
        declaration.is_row_by_row,
    )


def build_simulator(declaration: Declaration, table: Table, has_reading: np.ndarray) -> Simulator:
    """Trace the simulator on all of `table`, and restrict its graph to the rows with a reading."""
    untraced = _build_untraced_simulator(declaration, table)
    emulated = EmulatedRows.from_table(
        untraced.call_plan.functions, table, untraced.output_index, has_reading, declaration.roles
    )
    if emulated:
        emulated.check_coverage(untraced.call_plan, table)
    lognormal_names = [name for name, role in declaration.roles.aleatory.items() if role.is_log]
    simulator = bind_simulator(
        replace(untraced, emulated=emulated),
        declaration.build_probes(table.unit_count),
        allow_constant_columns=not declaration.noise.x_error_columns,
        spare_probes=declaration.build_spare_probes(table.unit_count),
        magnitude=declaration.reading_magnitude,
        lognormal_names=lognormal_names if declaration.noise.is_log else (),
    )
    if has_reading.all():
        return simulator
    if simulator.is_elementwise and not simulator.has_constant_columns:
        # The graph proves that the rows without a reading affect no other row.
        return simulator.with_table(table.select_rows(has_reading))
    return replace(simulator, measured_rows=np.flatnonzero(has_reading))


def _build_untraced_simulator(declaration: Declaration, table: Table) -> Simulator:
    roles = declaration.roles
    functions = build_experiment_functions(declaration.simulator, table, roles)
    is_called_by_row = table.experiment is None and bool(roles.aleatory)
    labels = table.experiments.tolist()
    call_plan = CallPlan(functions, labels, is_called_by_row, declaration.vectorized)
    return Simulator(table, call_plan, roles.unknown_names, None)
