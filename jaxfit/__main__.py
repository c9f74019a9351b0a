"""`python -m jaxfit`."""

from jaxfit.cli import main_and_exit

main_and_exit()
