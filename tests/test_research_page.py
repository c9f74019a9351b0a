"""docs/research.md, run as a reader would: in order, in an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NUMBER = re.compile(r"-?\d+(?:\.(\d+))?")


@pytest.mark.slow
def test_the_examples_print_what_the_page_shows(tmp_path):
    program, commands, shown = [], [], []
    page = (ROOT / "docs/research.md").read_text(encoding="utf-8")
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if named := re.search(r"^# (\S+\.(?:py|yaml))$", text, re.MULTILINE):
            (tmp_path / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / named[1]).write_text(text, encoding="utf-8")
        else:
            {"python": program, "sh": commands, "text": shown}[language].append(text)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "check": True}

    run = subprocess.run(
        [sys.executable, "-c", "".join(program)], stdout=subprocess.PIPE, text=True, **options
    )
    assert NUMBER.sub("#", run.stdout) == NUMBER.sub("#", "".join(shown)), run.stdout
    for found, expected in zip(NUMBER.finditer(run.stdout), NUMBER.finditer("".join(shown)), strict=True):
        last_digit = 10.0 ** -len(expected[1] or "")
        assert float(found[0]) == pytest.approx(float(expected[0]), abs=1.01 * last_digit), run.stdout

    subprocess.run(["bash", "-ec", "".join(commands)], **options)
    (sweep,) = tmp_path.glob("outputs/recA_sweep/*/recA_sweep_summary.csv")
    assert "refined,my_scores.high_pass,,20" in sweep.read_text(encoding="utf-8")
    (blur,) = tmp_path.glob("outputs/blur/*/blur.csv")
    assert len(blur.read_text(encoding="utf-8").splitlines()) == 3
