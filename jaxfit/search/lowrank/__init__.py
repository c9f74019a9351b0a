"""The low-rank engine. docs/lowrank.md derives it, and engine.py runs it.

In the order in which a search uses them:

    expansion.py  writes the template as profiles times harmonics, and weighs them by the map's spectrum
    basis.py      keeps the principal components of all the template's rotations
    clusters.py   sorts the rotations into clusters of neighbours
    wigner.py     gives each rotation's coefficients in that basis
    octant.py     correlates the basis with the map over an eighth of the template's ball
    factors.py    pads both sides of the products to few sizes, for the devices
    products.py   multiplies them, and finds each position's best rotation
    hopper.py     does most of that in one kernel, on the GPUs that can
    exact.py      has the chosen poses scored exactly, by direct_sums.py
    groups.py     sorts those poses into groups that share a turned template
    bricks.py     finds the parts of the ball that its mask touches
    cells.py      turns the template for those sums
    near_peaks.py finds the positions near the best peaks
    rivals.py     tries the runners-up there as well

on_one_gpu.py chains the steps from products.py on, for a short search whose data can stay on one card.
harmonics.py holds the special functions, and knows nothing of maps or templates.
"""
