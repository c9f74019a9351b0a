"""One driver for each Hydra experiment."""
