"""Tilt angles and doses as users have them, and what they do to a particle's transform."""

import numpy as np
import pytest

from jaxfit.errors import InputError
from jaxfit.io.tilts import read_doses, read_tilts
from jaxfit.maps.tomogram import Imaging


@pytest.mark.parametrize(
    "data",
    [
        b"  -60.00\n    0.50\n   57.00\n",
        b"\xef\xbb\xbf-60\r\n0.5\r\n57\r\n\r\n",
        b"# from the mdoc\n-6.0e1\n\n+.5\t\n57.",
        "−60\n0.5\n57\n".encode("utf-16"),
    ],
)
def test_a_file_of_tilts(tmp_path, data):
    (tmp_path / "a.tlt").write_bytes(data)
    assert read_tilts(tmp_path / "a.tlt").tolist() == [-60, 0.5, 57]


@pytest.mark.parametrize("given", ["-60,57", "-60:57", "-60 57", ["-60", "57"], (-60, 57)])
def test_a_range(given):
    assert read_tilts(given).tolist() == [-60, 57]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("-1.05\n1.05\n", "must span"),
        ("0\n120\n", "120°"),
        ("-60\nnan\n", "finite"),
        ("1 -60.0\n2 -57.0\n", "line 1"),
    ],
)
def test_what_is_no_tilt_series_is_refused(tmp_path, text, cause):
    (tmp_path / "a.tlt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_tilts(tmp_path / "a.tlt")


def test_one_dose_is_laid_out_from_the_middle_and_a_file_is_taken_as_it_is(tmp_path):
    tilts_deg = np.array([-20.0, -10, 0, 10, 20])
    assert read_doses("3", tilts_deg)[1].tolist() == [12, 6, 3, 9, 15]
    (tmp_path / "dose.txt").write_text("1\n2\n3\n4\n5\n")
    assert read_doses(tmp_path / "dose.txt", tilts_deg)[1].tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(InputError, match="5 values for 2 tilts"):
        read_doses(tmp_path / "dose.txt", tilts_deg[:2])


def test_the_ctf_the_wedge_and_the_dose_have_their_known_values():
    def along_x(imaging, *lengths):
        return imaging.transfer(np.array([0, 0, 1.0])[:, None] / lengths)

    # At 300 kV the wavelength is 0.01969 Å, so 3 µm puts the first zero near 24.6 Å.
    raw = Imaging((-60, 60), 3.0, phase_flipped=False)
    assert np.sign(along_x(raw, 24.8, 24.4)).tolist() == [1, -1]
    assert along_x(Imaging((-60, 60), 3.0), 20) == -along_x(raw, 20)
    assert raw.is_sampled(np.array([[1.7, 1.8, 0], [0, 0, 1], [1, 1, 0]])).tolist() == [True, False, True]
    # The critical exposure at 10 Å is 14.1 e/Å², which leaves 1 / e of the power.
    assert along_x(Imaging((-60, 60), doses=(14.1, 14.1)), 10) ** 2 == pytest.approx(np.exp(-1), rel=0.01)
