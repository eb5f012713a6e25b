"""From a PyMC model to a `Target` and back: the home of PyMC and PyTensor internals."""
