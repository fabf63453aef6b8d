"""The samplers, each of which implements the `Sampler` protocol."""
