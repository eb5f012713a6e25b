"""Find modes: of a density, and of a marginal whose effects are integrated out."""
