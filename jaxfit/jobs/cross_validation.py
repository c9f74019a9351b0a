"""How far to let a model follow the map: the choice of the stiffness, and of the map's weight."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfit.runtime.monitor import Monitor


class Trial(NamedTuple):
    setting: float
    work_fsc: float  # in the data that were fitted
    free_fsc: float  # in those that were held out


class Trials(NamedTuple):
    tried: Sequence[Trial] = ()
    good: Sequence[float] = ()  # the settings whose free FSC is about the best, in the same order

    def records(self, name: str) -> list[dict[str, float]]:
        """For run.json, with this name for the setting."""
        return [dict(zip((name, *Trial._fields[1:]), trial, strict=True)) for trial in self.tried]


def cross_validate(
    monitor: Monitor,
    what: str,
    settings: Sequence[float],
    attempt: Callable[[float], tuple[float, float]],
    tolerance: float,
) -> Trials:
    """Try ever freer settings, until the free FSC is more than a tolerance below its best.

    `attempt` refines with a setting, and gives the two FSCs. What went before has seen all data, so the free
    FSC only compares settings.
    """
    tried = list[Trial]()
    for setting in settings:
        monitor.advance(what, len(tried), len(settings))
        tried.append(Trial(setting, *attempt(setting)))
        if tried[-1].free_fsc < (good_enough := max(trial.free_fsc for trial in tried) - tolerance):
            break
    return Trials(tried, [trial.setting for trial in tried if trial.free_fsc >= good_enough])
