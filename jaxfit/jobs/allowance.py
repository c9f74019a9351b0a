"""What the searches after the first may cost in a single fit, for which someone is waiting.

A search that is finer by √2 costs about 16 times as much. What the coarse one missed has no signal at its
resolution, so where the finer one is too dear its steps give way, and not its resolution.
"""

from jaxfit import ops
from jaxfit.jobs.candidates import make_problem
from jaxfit.jobs.plan import LONGER_STEPS, USUAL_STEPS, Plan, make_plan
from jaxfit.maps.target import Target
from jaxfit.models.body import Body
from jaxfit.search import engines
from jaxfit.settings import Settings

# As `engines.cost` counts. The first is for all finer searches together: under ten seconds on two cores.
FOR_FINER_SEARCHES = 1.5e12
FOR_THE_OTHER_HAND = 3e11  # most hands are right, and a right model stands out even at the longest steps
MORE_CANDIDATES = 4  # times as many: between long steps, a true pose ranks in the hundreds and not first


def plan_within(
    allowance: float,
    target: Target,
    body: Body,
    settings: Settings,
    *,
    sharpening: float = 1.0,
    engine: str = "lowrank",
) -> Plan | None:
    """With the shortest steps that the allowance pays for; None if even the longest cost more."""
    for steps in (USUAL_STEPS, *LONGER_STEPS):
        plan = make_plan(target, body, settings, sharpening=sharpening, steps=steps)
        problem = make_problem(target, body, plan.resolution, plan.voxel, settings)
        rotation_count = len(ops.rotations(plan.angle, settings.rotation_set))
        if engines.cost(engine, problem, rotation_count) <= allowance:
            return plan
    return None
