from dataclasses import replace

import planted
import pytest
from search_cases import body

from jaxfit.jobs import fit
from jaxfit.maps.envelope import make_target
from jaxfit.parallel.monitor import Monitor
from jaxfit.search import engines
from jaxfit.settings import Settings


@pytest.mark.parametrize(("engine", "searches"), [("lowrank", 2), ("fft", 1)])
@pytest.mark.slow
def test_a_finer_search_is_budgeted_at_the_cost_of_the_engine_that_ran(engine, searches, monkeypatch):
    target, settings = make_target(planted.density(), planted.RESOLUTION / 2), Settings(candidates=32)
    first = fit._fit_with(target, body(), fit.make_plan(target, body(), settings), settings, Monitor())
    plans = []

    def as_if_by_the_engine(target, body, plan, *_):
        plans.append(plan)
        return replace(first, plan=plan, search=replace(first.search, engine=engine))

    budget = 2 * engines.cost("lowrank", first.search.problem, len(first.search.rotations))
    monkeypatch.setattr(fit, "_fit_with", as_if_by_the_engine)
    monkeypatch.setattr(fit.Fit, "was_foreseen", lambda _: False)
    monkeypatch.setattr(fit, "SHARPENINGS", fit.SHARPENINGS[:1])
    for limit in ("AFFORDABLE_WITH_A_FIT", "AFFORDABLE_WITHOUT_A_FIT"):
        monkeypatch.setattr(fit, limit, budget)
    fit.fit_body(target, body(), settings)
    assert len(plans) == searches
