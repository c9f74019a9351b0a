"""Chains with real bond lengths and angles that bend at their torsions, and maps of them.

A molecule is an array of `ATOM` records, so it is cut and joined as any array is.
"""

from functools import cache

import gemmi
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jaxfit.chemistry.residues import AMINO_ACIDS
from jaxfit.models.reading import model_from_structure
from jaxfit.ops.density_map import DensityMap

RESOLUTION, VOXEL, SHAPE_ZYX = 7.0, 2.0, (56, 72, 72)
ORIGIN_XYZ = np.array([-70.0, -72.0, -54.0])  # the box lies about zero
ATOM = np.dtype(
    [
        *[("chain", "U2"), ("number", int), ("residue", "U3"), ("name", "U4"), ("element", "U2")],
        *[("altloc", "U1"), ("occupancy", float), ("b", float), ("xyz", float, 3)],
    ]
)
# Radii in Å, angles in degrees and heights in Å of a thymidine in B-DNA.
_NUCLEOTIDE = {
    "P": (8.91, 95.2, 2.08), "OP1": (10.2, 91.1, 1.86), "OP2": (8.82, 103.3, 1.29), "O5'": (7.73, 88.0, 1.83),
    "C5'": (7.7, 79.8, 2.77), "C4'": (7.59, 69.9, 2.04), "O4'": (6.22, 66.0, 1.83), "C3'": (8.2, 69.9, 0.64),
    "O3'": (8.75, 61.4, 0.27), "C2'": (7.04, 73.2, -0.24), "C1'": (5.86, 67.4, 0.47),
    "N1": (4.63, 76.6, 0.42), "C2": (3.4, 67.4, 0.28), "O2": (3.64, 47.4, 0.19), "N3": (2.31, 83.9, 0.23),
    "C4": (2.94, 110.0, 0.32), "O4": (2.82, 136.6, 0.28), "C5": (4.35, 106.9, 0.46), "C6": (4.99, 92.2, 0.52),
}  # fmt: skip
_HELIX, _EXTENDED = (-60, -45), [(-120, 135), (-70, 145)]
_LOOP = [*_EXTENDED, (-65, -35), (-90, 0), (60, 40)]


def residue(number, name, atoms_xyz, chain="A", element=None):
    rows = [(chain, number, name, n, element or n[0], "", 1.0, 30.0, xyz) for n, xyz in atoms_xyz.items()]
    return np.array(rows, ATOM)


def _unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def attached(a, b, c, length, angle_deg, torsion_deg):
    """The fourth atom of a torsion."""
    along = _unit(c - b)
    normal = _unit(np.cross(b - a, along))
    angle, torsion = np.radians(angle_deg), np.radians(torsion_deg)[..., None]
    across = np.cos(torsion) * np.cross(normal, along) + np.sin(torsion) * normal
    return c + length * (np.sin(angle) * across - np.cos(angle) * along)


def _continued(last_xyz, torsions_deg):
    """N, CA, C, CB and the O before (tries, residues, 5, 3), from the ψ before each residue and its φ."""
    n, ca, c = np.broadcast_to(last_xyz[:3, None], (3, len(torsions_deg), 3))
    grown = []
    for psi, phi in torsions_deg.transpose(1, 2, 0):
        n = attached(n, ca, c, 1.329, 116.2, psi)
        o = attached(n, ca, c, 1.231, 120.8, 180.0)
        ca = attached(ca, c, n, 1.458, 121.7, 180.0)
        c = attached(c, n, ca, 1.525, 111.2, phi)
        grown.append(np.stack([n, ca, c, attached(c, n, ca, 1.53, 110.5, -122.5), o], axis=1))
    return np.stack(grown, axis=1)


def _best_piece(chain_xyz, rng, kinds, aim_xyz, tries=2000):
    """Of random pieces that run into nothing, the one nearest to a point."""
    torsions = np.stack([np.array(kind)[rng.integers(len(kind), size=tries)] for kind in kinds], axis=1)
    spreads = np.array([1 if kind == [_HELIX] else 12 for kind in kinds])
    phi, psi = (torsions + spreads[:, None] * rng.normal(size=torsions.shape)).transpose(2, 0, 1)
    pieces = _continued(chain_xyz[-1], np.stack([np.roll(psi, 1, axis=1), phi], axis=2))
    room = KDTree(chain_xyz[:-3].reshape(-1, 3)).query(pieces)[0].min((1, 2)) if len(chain_xyz) > 3 else 9
    near = np.concatenate([np.broadcast_to(chain_xyz[-3:], (tries, *chain_xyz[-3:].shape)), pieces], axis=1)
    distances = np.sqrt(((pieces[:, :, 1] - aim_xyz) ** 2).sum(-1).mean(1))
    costs = distances + 100 * np.maximum(3.6 - room, 0)
    best = np.argsort(costs)[:150]
    i, j = np.triu_indices(near.shape[1], 2)
    own = np.linalg.norm(near[best][:, i, :, None] - near[best][:, j, None], axis=-1).min((1, 2, 3))
    return pieces[best[np.argmin(costs[best] + 100 * np.maximum(2.85 - own, 0))]]


@cache
def chain(*plan, seed=0):
    """Chain A, along x. The plan gives the lengths of helical bundles and extended runs, in turn."""
    rng = np.random.default_rng(seed)
    xyz = np.array([[[0, 0, 0], [1.458, 0, 0], [2.009, 1.422, 0], [1.994, -0.77, -1.208], [0, 0, 0]]], float)
    centre_xyz = np.zeros(3)
    for index, end in enumerate(np.cumsum(plan)):
        while len(xyz) < end:
            if index % 2:
                kinds, aim_xyz = [_EXTENDED] * 6, xyz[-1, 1] + 60 * _unit(xyz[-1, 1] - xyz[:, 1].mean(0))
            else:
                kinds, aim_xyz = [_LOOP] * 4 + [[_HELIX]] * int(rng.integers(7, 14)), centre_xyz
            xyz = np.concatenate([xyz, _best_piece(xyz, rng, kinds[: end - len(xyz)], aim_xyz)])
        centre_xyz = xyz[-1, 1] + 13 * _unit(xyz[-1, 1] - xyz[:, 1].mean(0))
    n, ca, c, cb, _ = xyz.transpose(1, 0, 2)
    after = np.concatenate([n[1:], attached(n[-1:], ca[-1:], c[-1:], 1.329, 116.2, 140.0)])
    o = attached(after, ca, c, 1.231, 120.8, 180.0)
    residues = [
        dict(zip(("N", "CA", "C", "O", "CB"), five, strict=True))
        for five in zip(n, ca, c, o, cb, strict=True)
    ]
    for own in residues:
        _add_side_chain(own, residues)
    atoms = np.concatenate(
        [residue(number, "MET" if "SD" in own else "ALA", own) for number, own in enumerate(residues, 1)]
    )
    centred_xyz = atoms["xyz"] - atoms["xyz"].mean(0)
    axes = np.linalg.svd(centred_xyz, full_matrices=False)[2][:2]
    axes *= np.sign(axes @ centred_xyz[0])[:, None]
    atoms["xyz"] = (centred_xyz @ np.vstack([axes, np.cross(*axes)]).T).round(3)
    atoms.flags.writeable = False
    return atoms


def _add_side_chain(own, residues):
    """Makes a methionine of an alanine, if a rotamer has room."""
    others = [xyz for other in residues if other is not own for xyz in other.values()]
    chis = np.stack(np.meshgrid(*[[-60.0, 180.0]] * 3)).reshape(3, -1)
    cg = attached(own["N"], own["CA"], own["CB"], 1.52, 114.0, chis[0])
    sd = attached(own["CA"], own["CB"], cg, 1.81, 112.7, chis[1])
    sides = np.stack([cg, sd, attached(own["CB"], cg, sd, 1.79, 100.8, chis[2])], axis=1)
    room = KDTree([*others, own["O"]]).query(sides)[0].min(1)
    if room.max() > 3.2:
        own.update(zip(("CG", "SD", "CE"), sides[room.round(4).argmax()], strict=True))


def duplex(pairs):
    """Chains A and B, along x."""
    radii, angles, heights = np.array(list(_NUCLEOTIDE.values())).T
    residues = []
    for name, side in (("A", 1), ("B", -1)):
        for number in range(1, pairs + 1):
            step = number - (pairs + 1) / 2
            turn = side * np.radians(angles - 36 * step)
            xyz = np.stack([side * (heights - 3.38 * step), radii * np.cos(turn), radii * np.sin(turn)], 1)
            residues.append(residue(number, "DT", dict(zip(_NUCLEOTIDE, xyz, strict=True)), name))
    return np.concatenate(residues)


def changed(atoms, **fields):
    atoms = atoms.copy()
    for field, values in fields.items():
        atoms[field] = values
    return atoms


def moved(atoms, turn_rad=(0, 0, 0), shift_xyz=(0, 0, 0)):
    return changed(atoms, xyz=Rotation.from_rotvec(turn_rad).apply(atoms["xyz"].copy()) + shift_xyz)


def centred(atoms, at_xyz=(0, 0, 0)):
    return moved(atoms, shift_xyz=at_xyz - atoms["xyz"].mean(0))


def between(atoms, first, last):
    return atoms[(atoms["number"] >= first) & (atoms["number"] <= last)]


def at(atoms, number, name):
    return atoms["xyz"][(atoms["number"] == number) & (atoms["name"] == name)][0]


def swung(atoms, number, angle_deg):
    """With the ψ of one residue changed. All that has a higher number goes along."""
    pivot_xyz = at(atoms, number, "CA")
    turn = Rotation.from_rotvec(angle_deg * _unit(at(atoms, number, "C") - pivot_xyz), degrees=True)
    moving = (atoms["number"] > number) | ((atoms["number"] == number) & (atoms["name"] == "O"))
    turned_xyz = turn.apply(atoms["xyz"] - pivot_xyz) + pivot_xyz
    return changed(atoms, xyz=np.where(moving[:, None], turned_xyz, atoms["xyz"]))


def structure(atoms):
    model, made = gemmi.Model(1), gemmi.Structure()
    for name in dict.fromkeys(atoms["chain"].tolist()):
        own, rows = gemmi.Chain(name), atoms[atoms["chain"] == name]
        is_polymer = np.isin(rows["residue"], [*AMINO_ACIDS, "UNK", "DT"])
        for number in dict.fromkeys(rows["number"][np.lexsort([rows["number"], ~is_polymer])].tolist()):
            group, chosen = gemmi.Residue(), rows["number"] == number
            group.name, group.seqid = rows["residue"][chosen][0], gemmi.SeqId(number, " ")
            group.het_flag = "A" if is_polymer[chosen][0] else "H"
            for row in rows[chosen]:
                atom = gemmi.Atom()
                atom.name, atom.element = row["name"], gemmi.Element(row["element"])
                atom.altloc, atom.occ, atom.b_iso = row["altloc"] or "\0", row["occupancy"], row["b"]
                atom.pos = gemmi.Position(*row["xyz"])
                group.add_atom(atom)
            own.add_residue(group)
        model.add_chain(own)
    made.add_model(model)
    made.setup_entities()
    made.assign_serial_numbers()
    return made


def model(atoms, name="chain.pdb", predicted=False):
    made = structure(atoms)
    if predicted:
        made.info["_struct.title"] = "ALPHAFOLD PREDICTION"
    return model_from_structure(made, name=name)


def records(made):
    """The inverse of `structure`."""
    rows = [
        (s.chain.name, s.residue.seqid.num, s.residue.name, s.atom.name, s.atom.element.name,
         s.atom.altloc.strip("\0"), s.atom.occ, s.atom.b_iso, s.atom.pos.tolist())
        for s in made[0].all()
    ]  # fmt: skip
    return np.array(rows, ATOM)


def keys(atoms):
    return atoms[["chain", "number", "name", "altloc"]].tolist()


def matching(atoms, like):
    """Those that have the names of the others, in their order."""
    index = {key: row for row, key in enumerate(keys(atoms))}
    return atoms[[index[key] for key in keys(like)]]


def anchors(atoms):
    return atoms[np.isin(atoms["name"], ["CA", "C4'"]) & (atoms["element"] == "C")]


def error(atoms, truth):
    """The RMSD of the anchors that the first has."""
    own = anchors(atoms)
    return float(np.sqrt(((own["xyz"] - matching(truth, own)["xyz"]) ** 2).sum(1).mean()))


def density(*molecules, noise=0.04, seed=0):
    """Made with SciPy, so that it shares no code with the templates. No molecules make pure noise."""
    fine, sigma = 3, RESOLUTION / (2 * np.sqrt(3)) / VOXEL
    values = np.zeros(np.multiply(SHAPE_ZYX, fine), np.float32)
    for atoms in molecules:
        index_xyz = np.rint((atoms["xyz"] - ORIGIN_XYZ) / VOXEL * fine).astype(int)
        assert index_xyz.min() > 2 * fine, "a molecule leaves the box"
        masses = [gemmi.Element(element).weight for element in atoms["element"]] * atoms["occupancy"]
        np.add.at(values, tuple(index_xyz.T[::-1]), masses)
    values = ndimage.gaussian_filter(values, sigma * fine, mode="constant")[::fine, ::fine, ::fine]
    rough = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=SHAPE_ZYX), sigma / 2, mode="wrap"
    )
    values = values / (values.max() or 1) + noise * rough / rough.std()
    return DensityMap(values.astype(np.float32), VOXEL, tuple(ORIGIN_XYZ))
