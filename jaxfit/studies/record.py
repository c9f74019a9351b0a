"""A study's output folder: its resolved config, and the CSV that is also its record of progress."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError, safe_load

import jaxfit
from jaxfit import devices
from jaxfit.errors import InputError
from jaxfit.io.atomic import write_atomically
from jaxfit.studies.options import RUN_KEYS, Options
from jaxfit.studies.study import Row

FORMAT_VERSION = 1
_REMEDY = "give another output=, or overwrite=true to start again"


@dataclass(frozen=True)
class Record:
    folder: Path
    name: str

    def path(self, ending: str) -> Path:
        return self.folder / f"{self.name}{ending}"

    def resume(self, options: Options, inputs: dict[str, str]) -> list[Row]:
        """The rows that an earlier run of the very same study has finished."""
        wanted = {
            "format_version": FORMAT_VERSION,
            "jaxfit_version": jaxfit.__version__,
            "config": {key: value for key, value in options.items() if key not in RUN_KEYS},
            "inputs": inputs,
        }
        path = self.folder / "config.yaml"
        if not options["overwrite"] and (path.exists() or self.path(".csv").exists()):
            old, new = _flat(self._read_config(path)), _flat(wanted)
            if key := next((key for key in new | old if old.get(key) != new.get(key)), None):
                raise InputError(
                    f"{self.folder} holds a run whose {key} was {old.get(key)}, not {new.get(key)}; {_REMEDY}"
                )
            return self.rows() if self.path(".csv").exists() else []
        with write_atomically(path) as partial:
            partial.write_text(OmegaConf.to_yaml(wanted | {"devices": devices.describe()}), encoding="utf-8")
            # The old results go first, so that they never lie beside the new config.
            for ending in (".csv", "_summary.csv", ".png"):
                self.path(ending).unlink(missing_ok=True)
        return []

    def rows(self) -> list[Row]:
        try:
            with self.path(".csv").open(encoding="utf-8", newline="") as file:
                header, *lines = csv.reader(file)
            rows = [dict(zip(header, map(_value, line), strict=True)) for line in lines]
        except OSError as error:
            raise InputError(
                f"{self.path('.csv')} cannot be read: {error.strerror}; give the output= of an earlier run"
            ) from None
        except (ValueError, csv.Error):
            rows = []
        if not rows or not {"point", "input"} <= set(header):
            raise InputError(f"{self.path('.csv')} is damaged; {_REMEDY}")
        return rows

    def _read_config(self, path: Path) -> dict[str, Any]:
        with suppress(OSError, YAMLError):
            stored = safe_load(path.read_bytes())
            if isinstance(stored, dict) and "format_version" in stored:
                return {key: value for key, value in stored.items() if key != "devices"}
        raise InputError(f"{path} is missing or is not a study's config; {_REMEDY}")


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def _value(cell: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell or None
