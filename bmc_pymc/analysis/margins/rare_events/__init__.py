"""Tail probabilities and quantiles that plain sampling cannot resolve, by importance sampling.

All of it works on the standard normals from which `Populations` computes the aleatory values.

- An *event* is one output lying past one limit. A failed or extrapolated run is past every limit.
- A *hit* is a point at which an event occurs, and a *region* is a connected set of hits.
- The *plain sample* comes from the populations themselves, and has no weights.
- A *draw* is an epistemic draw, and a *run* is one evaluation of the function.

`fallback.py` is the entry point. It calls `estimation.py`, which finds the regions with
`subset_simulation.py` and `region_search.py`, fits a `proposal.py` to them, and reduces weighted
samples from `evaluators.py` with `events.py`. `plain_check.py` then checks the estimates.
"""
