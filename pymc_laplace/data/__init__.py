"""Read tables and encode their columns."""
