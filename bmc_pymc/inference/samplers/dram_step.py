"""DRAM as a PyMC step method."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.blocking import RaveledVars
from pymc.pytensorf import compile, join_nonshared_inputs, make_shared_replacements
from pymc.step_methods.arraystep import ArrayStepShared
from pymc.step_methods.compound import Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_value_vars_from_user_vars
from pytensor.graph.basic import Variable

from bmc_pymc.core.errors import format_items
from bmc_pymc.inference.samplers.dram_kernel import DramKernel
from bmc_pymc.inference.targets.protocol import replace_non_finite

# The largest factor by which one trial changes a coordinate's width, which is the step at which the
# second difference of the log density is 1.
_MAX_WIDTH_FACTOR = 30
# The maximum number of trials for one width. Together they span over 20 orders of magnitude.
_MAX_WIDTH_TRIAL_COUNT = 15
# A width is accepted if its second difference is within this factor of 1. Tuning corrects the
# remaining error.
_MAX_CURVATURE_FACTOR = 5


@dataclass_state
class _DramStepState(StepMethodState):
    tune: bool
    adaptation: dict[str, np.ndarray] | None


class DRAM(ArrayStepShared):
    """Delayed rejection adaptive Metropolis, for the continuous variables of any PyMC model.

    The proposal's covariance is learned during tuning, and a rejected proposal is followed by
    a narrower one. The statistics are `accepted`, `stage` (1 or 2, or 0 if both were rejected),
    `scaling` (the mean sd of the first proposal's unconstrained coordinates) and `lp`.

    Parameters
    ----------
    vars : sequence of Variable, optional
        The variables to update together. The default is all of them.
    S : array_like, optional
        An initial estimate of the posterior covariance on the unconstrained scale, as a matrix or
        its diagonal. By default, the width of each coordinate is measured at the initial point.
    model : pymc.Model, optional
        The model. The default is the one in the context.
    rng : int or numpy.random.Generator, optional
        The source of randomness. `pymc.sample` replaces it for each chain.
    initial_point : dict, optional
        Values of the model's value variables, which determine their shapes.
    compile_kwargs : dict, optional
        Keywords for compiling the log density with PyTensor.
    blocked : bool, default True
        Whether the variables are updated together, as opposed to one at a time.

    Raises
    ------
    ValueError
        If a variable is discrete, or `S` has the wrong shape.

    See Also
    --------
    sample : With `method="dram"`, runs the same algorithm from the posterior's modes.

    References
    ----------
    Haario, Laine, Mira and Saksman (2006), "DRAM: Efficient adaptive MCMC", Statistics and
    Computing 16.

    Examples
    --------
    >>> with pm.Model():
    ...     rate = pm.Gamma("rate", 3, 2)
    ...     idata = pm.sample(200, tune=200, step=bmc.DRAM(), chains=1, random_seed=1, quiet=True)
    >>> np.unique(idata.sample_stats["stage"]).tolist()
    [0, 1, 2]
    """

    name = "dram"
    default_blocked = True
    default_tune_steps = 2_000
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "accepted": (bool, []),
        "stage": (np.int64, []),
        "scaling": (np.float64, []),
        "lp": (np.float64, []),
    }
    _state_class = _DramStepState

    def __init__(
        self,
        vars: Sequence[Variable] | None = None,
        *,
        S: ArrayLike | None = None,
        model: pm.Model | None = None,
        rng: int | np.random.Generator | None = None,
        initial_point: Mapping[str, np.ndarray] | None = None,
        compile_kwargs: Mapping[str, object] | None = None,
        blocked: bool = True,
    ) -> None:
        model = pm.modelcontext(model)
        variables = model.value_vars if vars is None else get_value_vars_from_user_vars(vars, model)
        if discrete_names := [v.name for v in variables if not v.dtype.startswith("float")]:
            raise ValueError(
                f"DRAM updates continuous variables, but {format_items(discrete_names)} is discrete"
            )
        point = model.initial_point() if initial_point is None else initial_point
        dimension = sum(point[variable.name].size for variable in variables)
        self._initial_factor = None
        if S is not None:
            covariance = np.diag(S) if np.ndim(S) == 1 else np.asarray(S)
            if covariance.shape != (dimension, dimension):
                raise ValueError(
                    f"S must have shape ({dimension},) or {(dimension, dimension)}, "
                    f"not {np.shape(S)}"
                )
            self._initial_factor = np.linalg.cholesky(covariance)
        shared = make_shared_replacements(point, variables, model)
        (logp,), flat_input = join_nonshared_inputs(point, [model.logp()], variables, shared)
        self._logp_function = compile([flat_input], logp, **(compile_kwargs or {}))
        self._logp_function.trust_input = True
        self.reset_tuning()
        self.tune = True
        super().__init__(variables, shared, blocked=blocked, rng=rng)

    def reset_tuning(self) -> None:
        """Discard the adapted proposal.

        PyMC calls this before each chain.

        See Also
        --------
        DRAM.astep : Adapts the proposal during tuning.

        Examples
        --------
        >>> with pm.Model() as model:
        ...     x = pm.Normal("x")
        ...     step = bmc.DRAM(rng=1)
        >>> step.reset_tuning()
        >>> step.adaptation is None
        True
        """
        self.adaptation: dict[str, np.ndarray] | None = None
        self._last_points = np.empty(0)
        self._last_logp = np.empty(0)

    def _compute_logp(self, points: np.ndarray, chains: np.ndarray | None = None) -> np.ndarray:
        return replace_non_finite(np.array([self._logp_function(point) for point in points]))

    def astep(self, q0: RaveledVars) -> tuple[RaveledVars, list[dict[str, Any]]]:
        """Take one step from `q0`.

        PyMC calls this for each draw. During tuning, it also adapts the proposal.

        Parameters
        ----------
        q0 : pymc.blocking.RaveledVars
            The current point, as one vector on the unconstrained scale.

        Returns
        -------
        point : pymc.blocking.RaveledVars
            The next point.
        stats : list of dict
            One dict, with the statistics of this step.

        See Also
        --------
        pymc.sample : Runs the step method.

        Examples
        --------
        >>> with pm.Model() as model:
        ...     x = pm.Normal("x")
        ...     step = bmc.DRAM(rng=1)
        >>> point, stats = step.astep(pm.blocking.DictToArrayBijection.map(model.initial_point()))
        >>> sorted(stats[0])
        ['accepted', 'lp', 'scaling', 'stage']
        """
        points = q0.data[None].copy()
        # Another step method may have changed the variables in `shared`.
        is_unchanged = not self.shared and np.array_equal(self._last_points, points)
        logp = self._last_logp if is_unchanged else self._compute_logp(points)
        if self.adaptation is None:
            factor = self._initial_factor
            if factor is None:
                factor = np.diag(self._measure_widths(points[0], logp[0]))
            self.adaptation = vars(DramKernel.from_covariance_factors(factor[None]))
        kernel = DramKernel(**self.adaptation)
        (stage,) = kernel.advance_chains(points, logp, self._compute_logp, self.rng, self.tune)
        self.adaptation = vars(kernel)
        self._last_points = points.copy()
        self._last_logp = logp
        mean_sd = np.linalg.norm(kernel.covariance_factor[0], axis=1).mean()
        scaling = np.exp(kernel.log_scale[0]) * mean_sd
        stats = {"accepted": stage > 0, "stage": stage, "scaling": scaling, "lp": logp[0]}
        return RaveledVars(points[0], q0.point_map_info), [stats]

    def _measure_widths(self, point: np.ndarray, logp: float) -> np.ndarray:
        """Return each coordinate's step at which the second difference of `logp` is near 1."""
        widths = np.ones(len(point))
        for i, axis in enumerate(np.eye(len(point))):
            for _ in range(_MAX_WIDTH_TRIAL_COUNT):
                side_logp = self._compute_logp(point + np.outer([-1, 1], widths[i] * axis))
                curvature = abs(2 * logp - side_logp.sum())
                is_near_one = 1 / _MAX_CURVATURE_FACTOR < curvature < _MAX_CURVATURE_FACTOR
                if is_near_one or np.isnan(curvature):
                    break
                widths[i] /= np.clip(np.sqrt(curvature), 1 / _MAX_WIDTH_FACTOR, _MAX_WIDTH_FACTOR)
        return widths

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        """Return whether PyMC may assign this step method to `var`.

        PyMC calls this to select a step method for each variable that has none.

        Parameters
        ----------
        var : Variable
            The variable to sample.
        has_grad : bool
            Whether the log density has a gradient. DRAM does not use one.

        Returns
        -------
        Competence
            `COMPATIBLE` for a continuous variable, and `INCOMPATIBLE` otherwise.

        See Also
        --------
        pymc.sample : Assigns the step methods.

        Examples
        --------
        >>> bmc.DRAM.competence(pm.Normal.dist(), has_grad=False).name
        'COMPATIBLE'
        """
        return Competence.COMPATIBLE if var.dtype.startswith("float") else Competence.INCOMPATIBLE
