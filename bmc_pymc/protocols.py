"""The interfaces by which a user extends the library. The development page has examples."""

from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerState,
    Transition,
    UnsupportedModelError,
)
from bmc_pymc.inference.targets.protocol import Target
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.simulators.forward_model import ForwardModel

__all__ = [
    "Block",
    "BlockRequest",
    "ForwardModel",
    "ObservationModel",
    "Sampler",
    "SamplerState",
    "Target",
    "Transition",
    "UnsupportedModelError",
]
