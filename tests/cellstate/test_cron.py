"""The rules that docs/pipelines.md states."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from cellsched.cellstate.cron import next_time
from tests.commands import ROOT

SPRING, AUTUMN = "2027-03-28T00:45+01:00", "2027-10-31T00:45+02:00"
CASES = [
    ("0 */2 * * *", SPRING, ["28 04:00+02", "28 06:00+02", "28 08:00+02"]),
    ("0 */2 * * *", AUTUMN, ["31 02:00+02", "31 02:00+01", "31 04:00+01"]),
    ("0 0-23/2 * * *", SPRING, ["28 03:00+02", "28 04:00+02", "28 06:00+02"]),
    ("0 0-23/2 * * *", AUTUMN, ["31 02:00+02", "31 04:00+01", "31 06:00+01"]),
    ("*/30 2 * * *", SPRING, ["29 02:00+02", "29 02:30+02", "30 02:00+02"]),
    ("0 0 1 * MON", SPRING, ["29 00:00+02", "01 00:00+02", "05 00:00+02"]),
    ("0 0 */2 * MON", SPRING, ["29 00:00+02", "05 00:00+02", "19 00:00+02"]),
]


@pytest.mark.parametrize(("cron", "start", "expected_times"), CASES)
def test_daylight_saving_and_weekday_rules(cron, start, expected_times):
    time, times = datetime.fromisoformat(start), []
    for _ in expected_times:
        time = next_time(cron, "Europe/Berlin", time)
        times.append(f"{time.astimezone(ZoneInfo('Europe/Berlin')):%d %H:%M%z}"[:-2])
    assert times == expected_times


def test_manual_has_a_tested_example_of_each_rule():
    examples = re.findall(r"`(\S+ \S+ \S+ \* \S+)`", (ROOT / "docs/pipelines.md").read_text())
    assert set(examples) == {cron for cron, _, _ in CASES} - {"*/30 2 * * *"}
