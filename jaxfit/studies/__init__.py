"""One driver for each Hydra experiment."""

from jaxfit.lazy import lazy_attributes

__getattr__ = lazy_attributes(__name__)
