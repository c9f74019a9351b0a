"""Public functions with their jaxtyping annotations enforced. The product itself does not pay for that."""

from beartype import beartype
from jaxtyping import jaxtyped


def checked(function):
    return jaxtyped(function, typechecker=beartype)
