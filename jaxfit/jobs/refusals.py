"""What speaks against a pose that a search has found, and the reasons that the placer gives for it."""

from typing import NamedTuple

from jaxfit.jobs.fit import Fit
from jaxfit.jobs.job import Job
from jaxfit.jobs.judge import AS_THE_BEST, STANDS_OUT, shares_in_density
from jaxfit.jobs.results import Solution
from jaxfit.maps.support import Support
from jaxfit.models.placement import Placement

LEAST_LEAD = 1.0  # a pose with an equal beside it is a guess, and a guess is not placed
SAME_PART = 0.5  # of a further copy's supported residues, which the first copy must have supported too
LEAST_SUPPORTED = 0.3  # of the part that a copy was found by, once it is bent

ONLY_NOISE = "the map cannot be told from noise"
NO_ROOM = "no density is left that could hold it"
OUTDONE = "other models explain its sites better"
UNSUPPORTED = "the map bears out too little of it"
SECOND_HALF = "it is the other side of a hinge in a copy that is placed; build can bend that"
UNLIKE_ITS_COPIES = "it does not fit as the other copies do"


class Refusal(NamedTuple):
    """Why there is no further copy."""

    reason: str
    pose: Solution | None = None  # that was refused


def doubt(job: Job, found: Fit, index: int, verdict: str, least_inside: float) -> str:
    """What speaks against a pose on its own, if anything does."""
    if verdict == "unreliable":
        return "it fits no better than a wrong model would"
    if found.evidence.leads[index] < LEAST_LEAD:
        return "it has rivals that fit about as well"
    if verdict != "confident" and least_inside:
        (share,) = shares_in_density(job.target, found.search.body, found.poses.take([index]))
        return "it lies mostly outside density" if share < least_inside else ""
    return ""


def unlike_a_copy(found: Fit, index: int, first: Support) -> str:
    """With no number to stop at, a pose must stand out, and fit as the first copy did.

    If molecules bend, this search's best pose stands for that copy, and `lesser_copies` compares them later.
    """
    own = found.support.take([index])
    shared = (own.of_residues & first.of_residues).sum() / max(own.of_residues.sum(), 1)
    if not found.evidence.reaches(STANDS_OUT)[index]:
        return "it does not stand out enough to count as a copy"
    if shared < SAME_PART or own.well_fitting[0] < AS_THE_BEST * first.well_fitting[0]:
        return UNLIKE_ITS_COPIES
    return ""


def lacks_a_chain(job: Job, placement: Placement) -> bool:
    """Whether a complex was found by only some of its chains, whose site may belong to an earlier copy."""
    if len(chains := placement.molecule.chains) == 1:
        return False
    supported = job.supported(placement)
    return any(supported[residues].mean() < LEAST_SUPPORTED for residues in chains)
