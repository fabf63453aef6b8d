"""Posterior sampling: targets, the mode search, the samplers and their driver.

A unit is an experiment, or a row if the table has no experiment column. Each unit has its own
aleatory values, and the shared coordinates are those that all units have in common.
"""
