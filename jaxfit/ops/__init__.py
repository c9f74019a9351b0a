"""Pure, traceable JAX."""
