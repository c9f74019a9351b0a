"""The terms of an assembly whose rigid bodies are made of beads, and so are cheap to rearrange.

Densities are compared by ⟨a, b⟩ = v ∫ ∇a · ∇b, which weighs each frequency k by v k². That band-pass ignores
the solvent's level, and raises the outline over the bulk. A bead's density is a Gaussian g of variance v / 2,
so the product of two beads r apart is analytic:

    ⟨g, g shifted by r⟩ = (3 − r²/v) exp(−r²/2v) / (2π v)^(3/2).

With m the density of all beads and of what is fixed, the energy in nats is

    E = (n / 2) log(1 − 0.98 cc²) + clashes + links,     cc = ⟨m, ρ⟩ / √⟨m, m⟩,

where n counts the map's independent samples. The first term is minus the log-likelihood of ρ = α m + noise,
at the best α and noise level. Those two change slowly, so bodies are moved on the term's tangent,

    −gain ⟨m, ρ⟩ + cost ⟨m, m⟩,

which is one field for each bead and one potential between beads.

A *unit* is a body with a free pose. Under symmetry it stands for all its mates, and every sum is for one
asymmetric unit: over the units' beads, against the beads of all mates.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

from jaxfit.maps.filters import regrid, resample
from jaxfit.maps.grids import cut_box, dilated
from jaxfit.maps.simulation import point_density
from jaxfit.maps.target import Target
from jaxfit.models.body import PROTEIN_DENSITY, Body, Operators, spread_by_weight
from jaxfit.ops.arrays import Number, fft_size
from jaxfit.ops.density_map import DensityMap
from jaxfit.ops.filters import SIGMA_PER_RESOLUTION, sigma_between
from jaxfit.ops.sampling import PackedVolume, sample, sample_with_slopes
from jaxfit.ops.so3 import apply_matrix
from jaxfit.ops.spectra import frequencies
from jaxfit.ops.spreading import SPREAD_VARIANCE
from jaxfit.refine.moves import RigidPoses, Table
from jaxfit.refine.optimise import with_slopes
from jaxfit.refine.restraints import Crosslinks

FINEST_RESOLUTION = 15.0  # Å; beads show nothing finer
VOXELS_PER_RESOLUTION = 8  # every second voxel still samples the fields well
LONGEST_SIDE = 96  # voxels; each insertion transforms an eighth of the grid
TOUCHING = 0.3  # of a protein's density, which a bead that lies against a fixed body finds at its centre
MOST_EXPLAINED = 0.98  # of the map's variance; beads are not the atoms, however clean the map
CLASH = 10.0  # nats for two beads at one place, so that a helix through a neighbour outweighs several links
FAR = 60.0  # r²/v, beyond which the exponential would be subnormal, and slow


class Fields(NamedTuple):
    """All are for a bead of weight 1 at each voxel. The map ρ is scaled so that ⟨ρ, ρ⟩ = 1."""

    match_zyx: Table  # ⟨bead, ρ⟩
    overlap_zyx: Table  # 2 ⟨bead, fixed⟩
    clash_zyx: Table  # its squared depth in what is fixed: 0 where it touches
    fixed_products: Table  # ⟨fixed, ρ⟩ and ⟨fixed, fixed⟩
    origin_xyz: Table
    voxel_size: Number
    variance: Number  # v, in Å²


class Surroundings(NamedTuple):
    fields: Fields
    vacant: DensityMap  # the molecule's density where nothing is fixed
    resolution: float


def make_surroundings(
    target: Target, fixed_xyz: np.ndarray, fixed_masses: np.ndarray, *, bead_mass: float, bead_variance: float
) -> Surroundings:
    """`target` is the whole map, from which nothing has been subtracted."""
    longest = np.ptp(target.box_zyx, axis=0).max() * target.density.voxel_size
    resolution = max(
        target.resolution, FINEST_RESOLUTION, longest / LONGEST_SIDE * VOXELS_PER_RESOLUTION / 1.5
    )
    voxel_size = max(resolution / VOXELS_PER_RESOLUTION, longest / (LONGEST_SIDE - 1))
    density = _molecule(target, resolution, voxel_size)
    values = density.values_zyx

    def fixed_density(at_resolution: float) -> np.ndarray:
        if not len(fixed_masses):
            return np.zeros_like(values)
        return point_density(fixed_xyz, fixed_masses, at_resolution, like=density).values_zyx

    def filtered(volume_zyx: np.ndarray, gains: np.ndarray) -> np.ndarray:
        return np.fft.irfftn(np.fft.rfftn(volume_zyx) * gains, values.shape, (0, 1, 2))

    variance = 2 * ((SIGMA_PER_RESOLUTION * resolution) ** 2 + bead_variance)
    squares = (2 * np.pi * frequencies(np, values.shape) / voxel_size) ** 2
    band = variance * squares
    # Reading a field between its voxels blurs it too.
    bead = np.exp(-squares * (variance / 2 - SPREAD_VARIANCE * voxel_size**2) / 2)
    scaled = values / np.sqrt(np.vdot(values, filtered(values, band)) * voxel_size**3)
    fixed = fixed_density(resolution) / bead_mass
    filled = fixed_density(np.sqrt(bead_variance) / SIGMA_PER_RESOLUTION) / PROTEIN_DENSITY
    fields = Fields(
        match_zyx=filtered(scaled, band * bead),
        overlap_zyx=2 * filtered(fixed, band * bead),
        clash_zyx=np.maximum(filled - TOUCHING, 0) ** 2,
        fixed_products=np.array([np.vdot(filtered(fixed, band), x) for x in (scaled, fixed)]) * voxel_size**3,
        origin_xyz=np.array(density.origin_xyz),
        voxel_size=voxel_size,
        variance=variance,
    )
    vacant = np.maximum(values, 0) * (filled < TOUCHING)
    return Surroundings(fields, replace(density, values_zyx=vacant), resolution)


def _molecule(target: Target, resolution: float, voxel_size: float) -> DensityMap:
    """The map above its solvent, which fades out round the envelope, in a box that suits the FFT."""
    sigma = sigma_between(target.resolution, resolution)
    density = resample(target.uncut, voxel_size, sigma=sigma, box_zyx=target.box_zyx)
    widened = replace(target.envelope, values_zyx=dilated(target.envelope.values_zyx, 2))
    weights = regrid(resample(widened, widened.voxel_size, sigma=resolution / 4), density)
    if target.mask is not None:
        weights *= regrid(target.mask, density)
    values = (density.values_zyx.astype(float) - target.solvent) * weights
    shape = [2 * fft_size(size // 2 + 2) for size in values.shape]
    first_zyx = np.subtract(values.shape, shape) // 2
    return DensityMap(cut_box(values, first_zyx, shape), voxel_size, tuple(density.to_xyz(first_zyx)))


class Balance(NamedTuple):
    """The slopes of the map's term by −⟨m, ρ⟩ and by ⟨m, m⟩."""

    gain: float
    cost: float


class Sums(NamedTuple):
    """What the energy of an assembly is made of."""

    match: Table  # ⟨m, ρ⟩
    overlap: Table  # ⟨m, m⟩
    restraints: Table  # clashes and links

    @property
    def correlations(self) -> np.ndarray:
        return np.clip(self.match / np.sqrt(self.overlap), 0, 1)

    def energies(self, samples: float) -> np.ndarray:
        return samples / 2 * np.log1p(-MOST_EXPLAINED * self.correlations**2) + self.restraints

    def balance(self, samples: float) -> Balance:
        explained = MOST_EXPLAINED * self.correlations**2
        steepness = samples * explained / (1 - explained)
        return Balance(steepness / self.match, steepness / (2 * self.overlap))


class Landscape(NamedTuple):
    """All that the energy depends on, but for the poses."""

    fields: Fields
    own_xyz: Table  # (3, beads), each in its unit's frame
    weights: Table  # (beads,): about 1, and 0 for padding
    membership: Table  # (units, beads): 1 where the unit has the bead
    contact: Number  # Å; beads that are closer clash
    mates: Operators  # the identity first
    links: Crosslinks

    def beads_xyz(self, poses: RigidPoses) -> jax.Array:
        """Shape (3, beads)."""
        moves = jnp.concatenate([poses.rotations, poses.centres_xyz[:, :, None]], axis=2).reshape(-1, 12)
        moves = jnp.matmul(moves.T, self.membership, precision="highest").reshape(3, 4, -1)
        x, y, z = self.own_xyz
        return moves[:, 0] * x + moves[:, 1] * y + moves[:, 2] * z + moves[:, 3]

    def field_zyx(self, balance: Balance) -> jax.Array:
        """The energy of a bead that is alone with what is fixed."""
        fields = self.fields
        of_map = balance.cost * fields.overlap_zyx - balance.gain * fields.match_zyx
        return jnp.add(of_map, CLASH * fields.clash_zyx)

    def overlaps(self, squares: jax.Array) -> jax.Array:
        """⟨g, g⟩ of beads at these squared distances."""
        variance = self.fields.variance
        ratios = jnp.minimum(squares / variance, FAR)
        return (3 - ratios) * jnp.exp(-ratios / 2) * (2 * np.pi * variance) ** -1.5

    def clashes(self, squares: jax.Array) -> jax.Array:
        return CLASH * jnp.maximum(1 - squares / self.contact**2, 0) ** 2

    def potential(self, balance: Balance, squares: jax.Array) -> jax.Array:
        """The energy of a pair of beads."""
        return 2 * balance.cost * self.overlaps(squares) + self.clashes(squares)

    def sums(self, poses: RigidPoses) -> Sums:
        fields, beads_xyz = self.fields, self.beads_xyz(poses)
        index_zyx = to_index_zyx(beads_xyz, fields.origin_xyz, fields.voxel_size)
        squares = squared_distances(beads_xyz, with_mates(self.mates, beads_xyz))
        pair_weights = self.weights[:, None] * jnp.tile(self.weights, len(self.mates.rotations))
        match, overlap, clash = (jnp.sum(self.weights * sample(packed(one), index_zyx)) for one in fields[:3])
        return Sums(
            fields.fixed_products[0] + match,
            fields.fixed_products[1] + overlap + jnp.sum(pair_weights * self.overlaps(squares)),
            CLASH * clash + jnp.sum(pair_weights * self.clashes(squares)) / 2 + self.links(poses),
        )


def field_term(field: PackedVolume, origin_xyz: Table, voxel_size: Number, beads_xyz: jax.Array) -> jax.Array:
    """The field at each bead of (3, beads)."""
    values, slopes_zyx = sample_with_slopes(
        field, to_index_zyx(jax.lax.stop_gradient(beads_xyz), origin_xyz, voxel_size)
    )
    return with_slopes(values, beads_xyz, jnp.stack(slopes_zyx[::-1]) / voxel_size, axis=0)


def pair_term(
    landscape: Landscape, balance: Balance, beads_xyz: jax.Array, weights: Table, mates: Operators
) -> jax.Array:
    """Half the potential between beads (3, n) and their images under `mates`, a set that holds its inverses.

    So each pair occurs twice, and the slope by a bead i is Σ_j w_i w_j u'(r²) 2 (x_i − y_j) with the images y
    held still. That is one matrix product, which is several times as fast as what `jax.grad` derives.
    """
    own_xyz = jax.lax.stop_gradient(beads_xyz - beads_xyz[:, :1])  # small numbers, for the difference below
    images_xyz = with_mates(mates, jax.lax.stop_gradient(beads_xyz)) - jax.lax.stop_gradient(beads_xyz[:, :1])
    squares = squared_distances(own_xyz, images_xyz)
    values, slopes = jax.jvp(
        lambda at: landscape.potential(balance, at), (squares,), (jnp.ones_like(squares),)
    )
    image_weights = jnp.tile(weights, len(mates.rotations))
    moments = jnp.matmul(
        jnp.concatenate([images_xyz * image_weights, image_weights[None]]), slopes.T, precision="highest"
    )
    slopes_xyz = 2 * (own_xyz * moments[3] - moments[:3])
    return jnp.sum(
        weights * with_slopes(jnp.sum(values * image_weights, axis=1) / 2, beads_xyz, slopes_xyz, axis=0)
    )


def with_mates(mates: Operators, points_xyz: jax.Array) -> jax.Array:
    """Points (3, n) under each operator in turn, shape (3, operators × n)."""
    turned_xyz = jax.vmap(apply_matrix, (0, None), 1)(jnp.asarray(mates.rotations), points_xyz)
    return (turned_xyz + mates.translations_xyz.T[:, :, None]).reshape(3, -1)


def squared_distances(a_xyz: jax.Array, b_xyz: jax.Array) -> jax.Array:
    """Between points (3, n) and (3, m), shape (n, m)."""
    x, y, z = ((a[:, None] - b) ** 2 for a, b in zip(a_xyz, b_xyz, strict=True))
    return x + y + z


def to_index_zyx(points_xyz: jax.Array, origin_xyz: Table, voxel_size: Number) -> jax.Array:
    return ((points_xyz - origin_xyz[:, None]) / voxel_size)[::-1]


def packed(field_zyx: Table) -> PackedVolume:
    return PackedVolume(jnp.pad(field_zyx, 1).ravel(), np.array(field_zyx.shape, np.int32) + 2)


POINTS_PER_BEAD = 40  # of the sample that is clustered
ROUNDS = 20  # of Lloyd's algorithm


class Beads(NamedTuple):
    centres_xyz: np.ndarray  # (beads, 3), in the body's frame
    masses: np.ndarray  # (beads,), in Da
    variance: float  # Å², of the atoms about their bead's centre, along one axis


def make_beads(body: Body, count: int) -> Beads:
    """By k-means, from beads spread along the chain. A bead that is left with no points has no mass."""
    points_xyz = body.points_xyz[spread_by_weight(body.masses, POINTS_PER_BEAD * count)]
    centres_xyz = points_xyz[POINTS_PER_BEAD // 2 :: POINTS_PER_BEAD]
    for _ in range(ROUNDS):
        nearest = cdist(points_xyz, centres_xyz, "sqeuclidean").argmin(1)
        sizes = np.bincount(nearest, minlength=count)
        sums_xyz = np.stack([np.bincount(nearest, along, count) for along in points_xyz.T], axis=1)
        centres_xyz = np.where(sizes[:, None], sums_xyz / np.maximum(sizes, 1)[:, None], centres_xyz)
    variance = float(((points_xyz - centres_xyz[nearest]) ** 2).mean())
    return Beads(centres_xyz, sizes / sizes.sum() * body.masses.sum(), variance)
