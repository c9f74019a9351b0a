"""jaxfit places atomic models in cryo-EM density maps."""

__version__ = "0.1.0"
