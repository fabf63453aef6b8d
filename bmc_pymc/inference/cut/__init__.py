"""The cut posterior: one conditional distribution for each draw of the cut variables.

Such a draw is called an imputation.
"""
