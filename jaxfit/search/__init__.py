"""Exhaustive search: for each position, the best of a set of rotations.

engines.py     `exhaustive_search`, and the choice of an engine. Start here.
problem.py     what the built-in engines take, and what every engine returns
loop.py        `Engine`, and the plain loop over rotations
fft.py         the engines `fft` and `pruned`, which run that loop; texture.py may turn their templates
lowrank/       the engine `lowrank`, which does not
peaks.py       from the best scores to a list of positions
rough.py       the first pass of a screen, for many templates at once
tomogram.py    the search of one tile of a tomogram, which tiles.py cuts
half_turns.py  the symmetry of a grid, by which `lowrank` and rough.py score four rotations as one
"""
