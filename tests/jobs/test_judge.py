"""The limits of a verdict, on made-up measures."""

import numpy as np
import pytest

from jaxfit.jobs.judge import Ranking, weigh_evidence
from jaxfit.maps.support import Support


@pytest.mark.parametrize(("mass", "verdict"), [(5e3, "unreliable"), (15e3, "confident")])
def test_a_body_that_is_hardly_larger_than_the_blur_fits_anywhere(mass, verdict):
    ranking = Ranking(None, np.array([6.5]), np.array([2.0]), np.array([0.3]))
    support = Support(np.array([0.85]), np.array([0.9]), np.ones((1, 40), bool), np.ones(1))
    assert weigh_evidence(ranking, support, mass, resolution=21).verdicts() == [verdict]
