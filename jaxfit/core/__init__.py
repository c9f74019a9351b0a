"""Import paths that an earlier release taught. Nothing in jaxfit uses them."""

from jaxfit.lazy import lazy_attributes

__getattr__ = lazy_attributes(__name__)
