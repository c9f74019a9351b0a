"""Exhaustive search: for each position, the best of a set of rotations. Start at engines.py."""
