"""Import paths that an earlier release taught. Nothing in jaxfit uses them."""
