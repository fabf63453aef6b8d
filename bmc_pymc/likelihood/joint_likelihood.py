"""Make the group that `pm.compute_log_likelihood` writes add up to the joint log-likelihood.

The log density of correlated readings is leave-one-out, as `az.loo` requires, and a potential adds
the difference from the joint density. PyMC stores no potentials, but `az.psense` takes the sum of
the stored terms for the joint. So the difference is stored as one more term.
"""

import pymc as pm
from pytensor.graph.basic import Variable

from bmc_pymc.backend.pymc_adapter import add_log_likelihood_term

CORRECTION_SUFFIX = "_joint_correction"


def add_joint_correction(observed_name: str, correction: Variable) -> Variable:
    """Add the scalar `correction` to the model in context, and return its potential."""
    potential = pm.Potential(f"{observed_name}_dependence", correction)
    add_log_likelihood_term(pm.modelcontext(None), f"{observed_name}{CORRECTION_SUFFIX}", potential)
    return potential
