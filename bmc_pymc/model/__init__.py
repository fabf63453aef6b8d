"""Build a PyMC model from a declaration, and identify the model of a stored result."""
