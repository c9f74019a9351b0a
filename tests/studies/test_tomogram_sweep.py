"""The study of F1 against noise and angular step, and its judge."""

import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from studying import run_experiment

from jaxfit.studies.tomograms import Simulated, agreement


def test_a_second_pick_of_one_particle_is_false():
    truth = Simulated(None, np.array([[0.0, 0, 0], [20, 0, 0], [40, 0, 0]]), np.stack([np.eye(3)] * 3))
    positions_xyz = np.array([[1.0, 0, 0], [20, 1, 0], [0, 1, 0], [9, 9, 9]])
    rotations = Rotation.from_rotvec([[0, 0, 5]] * 4, degrees=True).as_matrix()
    expected = {"f1": 4 / 7, "best_f1": 0.8, "precision": 0.5, "recall": 2 / 3}
    expected |= {"median_angle_deg": 5, "median_shift_voxels": 1}
    assert agreement(truth, positions_xyz, rotations, 2) == pytest.approx(expected)


@pytest.mark.slow
def test_particles_are_found_in_little_noise_and_lost_in_much(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "experiment=tomogram_sweep output=out noises=[0.15,3] angles=20 copies=6 box=[66,66,42]"
    assert run_experiment(words.split()) == 0
    clear, noisy = csv.DictReader(Path("out/tomogram_sweep.csv").read_text().splitlines())
    assert (float(clear["best_f1"]), float(noisy["f1"])) == (1, 0)
    assert Path("out/tomogram_sweep.png").exists()
