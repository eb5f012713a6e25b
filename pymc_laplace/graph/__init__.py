"""From a PyMC model to a density on a flat vector, and back to named variables."""
