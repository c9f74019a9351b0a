"""A tiny tomogram with known particles. All tests use its shape, and so share their compiled programs."""

from functools import cache

import numpy as np

import jaxfit
from jaxfit.studies.tomograms import USUAL_IMAGING, agreement, simulate_tomogram

VOXEL_SIZE, SHAPE_ZYX, COPIES = 10.0, (42, 66, 66), 8
TILTS = USUAL_IMAGING.tilts_deg


@cache
def model(seed=0):
    """A branched, chiral lump of 170 kDa, about 55 Å in radius."""
    rng = np.random.default_rng(seed)
    lobes_xyz = np.array([[0, 0, 0], [36, 0, 0], [-16, 30, 0], [-16, 30, 28], [-22, -26, -8], [36, -8, -26]])
    points_xyz = (lobes_xyz + seed * rng.normal(0, 10, (6, 3)))[:, None] + rng.normal(0, 7, (6, 100, 3))
    return jaxfit.make_model(points_xyz.reshape(-1, 3), np.full(600, 285.0), name="lump")


@cache
def simulated(noise=0.2, copies=COPIES, **options):
    return simulate_tomogram([model()], copies, SHAPE_ZYX, VOXEL_SIZE, noise, **options)


def with_values(values_zyx):
    return jaxfit.DensityMap(np.ascontiguousarray(values_zyx), VOXEL_SIZE, name="tomogram")


def pick(tomogram=None, template=None, tilts=TILTS, **options):
    return jaxfit.pick(
        tomogram or simulated().tomogram, template or model(), tilts, **{"defocus": 3} | options
    )


@cache
def result():
    return pick()


def judged(picks, truth=None):
    return agreement(truth or simulated(), picks.positions_xyz, picks.rotations, tolerance_voxels=2)


def write_inputs(folder):
    """The words of the command that name them."""
    jaxfit.write_map(simulated().tomogram, folder / "cell.rec")
    model().structure.write_pdb(str(folder / "lump.pdb"))  # it reads back as a trace, with a warning
    np.savetxt(folder / "cell.rawtlt", TILTS, "%8.2f")
    return [
        str(word) for word in (folder / "cell.rec", folder / "lump.pdb", "--tilts", folder / "cell.rawtlt")
    ]
