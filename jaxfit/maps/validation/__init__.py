"""How well a placed model agrees with a map, by published measures. docs/validation.md defines them."""
