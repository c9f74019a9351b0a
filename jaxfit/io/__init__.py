"""Reading and writing files. Axis order and units are converted here and nowhere else."""

from jaxfit.lazy import lazy_attributes

__getattr__ = lazy_attributes(__name__)
