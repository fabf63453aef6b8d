"""Tapes: long sequences of scalar operations that one precompiled kernel runs and differentiates.

PyTensor takes milliseconds to differentiate and rewrite each node of a graph, so an unrolled loop
would take minutes. A tape is data, and the graph holds a single node for all of it.
"""
