"""How well `pick` finds the particles of a simulated tomogram, against noise and angular step."""

from dataclasses import fields
from functools import lru_cache

from matplotlib.figure import Figure

from jaxfit.api.pick import pick
from jaxfit.errors import InputError
from jaxfit.models.body import body_of_atoms
from jaxfit.models.reading import model_from_structure, read_model
from jaxfit.settings import Settings
from jaxfit.studies.structures import SYNTHETIC
from jaxfit.studies.study import Options, Row, Study, digest, grid, levels, select
from jaxfit.studies.style import draw_shares
from jaxfit.studies.synthetic import synthetic_chain, synthetic_hexamer
from jaxfit.studies.tomograms import USUAL_IMAGING, Simulated, agreement, simulate_tomogram

TOLERANCE_RADII = 0.7  # of gyration, within which a pick is right
SPARE_PICKS = 2  # times the copies, so that the best cut-off can be found afterwards
PANELS = {"f1": "at the automatic cut-off", "best_f1": "at the best cut-off"}


def plan(options: Options) -> Study:
    options.refuse(**{field.name: "leave it out" for field in fields(Settings)} | {"angle": "use angles="})
    noises, angles_deg = (
        options.numbers("noises", "units of protein's density"),
        options.numbers("angles", "degrees"),
    )
    copies, seed, voxel_size = (
        options.count("copies"),
        options.count("seed", least=0),
        options.number("voxel_size"),
    )
    if not isinstance(box := options["box"], list) or len(box) != 3:
        raise InputError(f"box is {box!r}; give the voxels along x, y and z, as [84,84,60]")
    shape_zyx = [Options(box=side).count("box", least=32) for side in box[::-1]]
    residues = options.count("residues", least=120)
    model = model_from_structure(synthetic_chain(residues, seed=1), name="synthetic chain")
    decoy = model_from_structure(synthetic_hexamer(residues // 6), name="ring")
    if (source := options.text("structure")) not in (None, SYNTHETIC):
        model = read_model(str(source))
    tolerance_voxels = TOLERANCE_RADII * body_of_atoms(model).gyration_radius / voxel_size

    @lru_cache(maxsize=1)
    def simulated(noise: float) -> Simulated:
        return simulate_tomogram([model, decoy], copies, shape_zyx, voxel_size, noise, seed=seed)

    def measure(noise: float, angle_deg: float) -> list[Row]:
        truth, imaging = simulated(noise), USUAL_IMAGING
        known = {"defocus": imaging.defocus_um, "angle": angle_deg, "particles": SPARE_PICKS * copies}
        (picks,) = pick(truth.tomogram, model, imaging.tilts_deg, **known).tomograms  # type: ignore[arg-type]
        above = picks.scores >= picks.cut_off
        figures = agreement(truth, picks.positions_xyz[above], picks.rotations[above], tolerance_voxels)
        figures["best_f1"] = agreement(truth, picks.positions_xyz, picks.rotations, tolerance_voxels)[
            "best_f1"
        ]
        rounded = {name: None if value is None else round(value, 3) for name, value in figures.items()}
        return [{"rotations": picks.details["rotations"], "picks": int(above.sum()), **rounded}]

    label = f"{copies} copies of {model.name}, in voxels of {voxel_size:g} Å"
    inputs = {"atoms": digest(model.positions_xyz, model.masses)}
    return Study(grid(noise=noises, angle_deg=angles_deg), measure, label, inputs)


def report(rows: list[Row], figure: Figure) -> list[Row]:
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (share, title) in zip(panels, PANELS.items(), strict=True):
        cells = draw_shares(axes, rows, x="angle_deg", y="noise", share=share)
        axes.set(title=title, xlabel="step between rotations (°)")
    panels[0].set_ylabel("noise (protein's density is 1)")
    figure.colorbar(cells, ax=panels, label="F1")
    return [
        {"noise": noise} | {f"f1_at_{row['angle_deg']:g}_deg": row["f1"] for row in select(rows, noise=noise)}
        for noise in sorted(levels(rows, "noise"))
    ]
