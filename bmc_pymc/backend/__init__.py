"""Execution of PyTensor graphs, in NumPy or as native code."""
