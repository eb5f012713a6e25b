"""The stages that draw. Each returns a `Sample`, or a `Failure` that says why not."""
