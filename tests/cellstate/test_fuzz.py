"""Parsers return the right value for valid input, and an `InputError` or a value for any other."""

import json
from contextlib import suppress
from fractions import Fraction
from math import ceil
from typing import get_args

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from cellsched.cellstate import units, wire
from cellsched.cellstate.attempts import Attempt, Launch
from cellsched.cellstate.codec import decode_record, encode_record
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.jobfile import read_jobs
from cellsched.cellstate.spec import JobSpec, parse_jobs
from cellsched.lab.traces import read_trace

seeded = settings(
    derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck)
)
WORDS = ["", "0", "1", "-1", "1.5", "1e400", "9" * 400, "nan", "inf", "٣", "²", "\0", "\ud800", "x"]
WORDS += [
    "m",
    "Gi",
    "s",
    "h",
    " ",
    ".",
    ":",
    "/",
    "*",
    "@daily",
    "1-00:00:00",
    "2020-01-01T00:00:00",
]
words = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
scalars = words | st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.none()
KEYS = ["cpu", "memory", "gpu", "disk", "http", "port", "command", "source", "deadline", "machine"]
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=3,
)
HEADERS = {
    "swf": ("; MaxProcs: 4", " ", "1 0 0 10 1 -1 -1 1 20 -1 1 1 1 1 1 1 1 1"),
    "csv": (
        "submit,duration,tasks,cpu,memory,gpu,gang,priority,team,estimate",
        ",",
        "0s,5s,1,1,1Gi,1,true,0,a,9s",
    ),
    "sacct": (
        "JobID|Submit|Elapsed|NCPUS|NNodes|ReqMem|Timelimit|AllocTRES",
        "|",
        "1|2020-01-01T00:00:00|00:01:00|2|1|4G|01:00:00|cpu=2,gres/gpu=1",
    ),
}


@seeded
@given(scalars)
@pytest.mark.parametrize("kind", ["bytes", "cpu_millis", "gpu_millis", "seconds"])
def test_units(kind, value):
    with suppress(InputError):
        assert 0 <= getattr(units, f"parse_{kind}")(value) < float("inf")


@settings(seeded, max_examples=1000)
@given(st.dictionaries(st.sampled_from(sorted(JobSpec.spellings())), values, max_size=2))
def test_a_job_that_is_accepted_can_be_stored(changes):
    with suppress(InputError):
        [job] = parse_jobs([{"name": "a", "command": "b"} | changes])
        assert "\\u0000" not in job.model_dump_json()


@seeded
@given(
    st.lists(st.sampled_from([*"\n\t :-[]{}&*!?,'\"|#", "a", "name: a\n", "---", "<<", "!!set"]))
)
def test_job_files(tmp_path, pieces):
    (path := tmp_path / "job.yaml").write_text("".join(pieces))
    with suppress(InputError):
        assert all(spec.command for spec in read_jobs([path])[1])


@pytest.mark.parametrize("hints", ["[" * 5000 + "]" * 5000, "&a [*a]"])
def test_nesting_is_limited(tmp_path, hints):
    (path := tmp_path / "job.yaml").write_text(f"name: a\ncommand: b\nhints: {{a: {hints}}}")
    with pytest.raises(InputError):
        read_jobs([path])


@seeded
@given(st.dictionaries(st.integers(0, 17), words, max_size=2))
@pytest.mark.parametrize("kind", HEADERS)
def test_traces(tmp_path, kind, changes):
    header, separator, row = HEADERS[kind]
    cells = [changes.get(n, cell) for n, cell in enumerate(row.split(separator))]
    text = f"{header}\n{row}\n{separator.join(cells)}\n"
    (path := tmp_path / "trace").write_text(text, errors="replace")
    try:
        jobs = read_trace(path, kind).jobs
    except InputError:
        assert changes
    else:
        assert all(0 <= job.seconds < float("inf") for job in jobs)


MESSAGES = [
    wire.Hello("m", "id", 1, 1, {}),
    wire.Report([Attempt(1, 1, 0, 1, 1)], 0),
    wire.Heartbeat(),
    wire.Assignments([]),
    wire.Renewal(0),
]


@seeded
@given(st.sampled_from(MESSAGES), st.data())
def test_wire_messages(message, data):
    fields = msgspec.to_builtins(message)
    target = fields["attempts"][0] if isinstance(message, wire.Report) else fields
    target[data.draw(st.sampled_from(sorted(target)))] = data.draw(values)
    for codec in (wire.TO_SERVER, wire.TO_AGENT):
        with suppress(msgspec.DecodeError):
            assert isinstance(codec.decode(json.dumps(fields)), type(message) | None)


SIZE_UNITS = {"B": 1, "k": 1000, "MB": 10**6, " gb": 10**9, "Ki": 1024, "Mi": 2**20, "GiB": 2**30}
decimals = st.decimals(0, 10**6, places=3).map(str)


@seeded
@given(decimals, st.sampled_from(sorted(SIZE_UNITS)), st.integers(0, 99), st.integers(0, 99))
def test_valid_amounts_have_their_exact_value(number, unit, hours, minutes):
    assert units.parse_bytes(number + unit) == ceil(Fraction(number) * SIZE_UNITS[unit])
    assert units.parse_cpu_millis(number) == Fraction(number) * 1000
    assert units.parse_cpu_millis(f"{number}m") == ceil(Fraction(number))
    assert units.parse_gpu_millis(hours) == units.parse_gpu_millis(f"{hours}000m") == hours * 1000
    expected_seconds = 3600 * hours + 60 * minutes + float(number)
    assert units.parse_seconds(f"{hours}h{minutes}m{number}s") == pytest.approx(expected_seconds)


# With text that YAML would otherwise read as a number, a boolean or syntax.
printable_text = st.sampled_from(["1.10", "007", "no", "a: b", "#", "~"]) | st.text(
    st.characters(categories=["L", "N", "P", "S"], include_characters=" "), min_size=1, max_size=9
)
valid_jobs = st.fixed_dictionaries(
    {
        "name": st.from_regex(r"[a-z0-9][A-Za-z0-9._-]{0,9}", fullmatch=True),
        "command": st.lists(printable_text, min_size=1, max_size=3),
    },
    optional={
        "count": st.integers(1, 1_000_000),
        "priority": st.integers(0, 399),
        "at_most_once": st.booleans(),
        "env": st.dictionaries(st.sampled_from("ABC"), printable_text),
        "labels": st.dictionaries(printable_text, printable_text, max_size=2),
        "hints": st.fixed_dictionaries({"x": st.lists(st.integers() | st.booleans(), max_size=2)}),
    },
)


@settings(seeded, max_examples=100)
@given(valid_jobs, st.integers(10, 10**8), st.booleans())
def test_valid_job_files_keep_every_value(tmp_path, job, cpu_millis, is_json):
    document, path = job | {"resources": {"cpu": f"{cpu_millis}m"}}, tmp_path / "job.yaml"
    path.write_text(json.dumps(document)) if is_json else YAML(typ="safe", pure=True).dump(
        document, path
    )
    [spec] = read_jobs([path])[1]
    assert {key: getattr(spec, key) for key in job} == job
    assert spec.resources.cpu_millis == cpu_millis


@settings(seeded, max_examples=50)
@given(st.integers(1, 86_399), st.integers(1, 64), st.integers(1, 999))
@pytest.mark.parametrize("kind", HEADERS)
def test_valid_trace_rows_keep_every_value(tmp_path, kind, seconds, task_count, mebibytes):
    elapsed = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    row = {
        "swf": f"1 0 0 {seconds} 1 -1 -1 {task_count} -1 {mebibytes * 1024}" + " 1" * 8,
        "csv": f"0s,{seconds}s,{task_count},1,{mebibytes}Mi",
        "sacct": f"1|2020-01-01T00:00:00|{elapsed}|{task_count}|{task_count}|{mebibytes}Mn|",
    }[kind]
    (path := tmp_path / "trace").write_text(f"{HEADERS[kind][0]}\n{row}\n")
    [job] = read_trace(path, kind).jobs
    assert job[1:5] == (seconds, task_count, 1000, mebibytes << 20)


numbers, seconds = st.integers(0, 2**62), st.floats(0, 2e9)
attempts = st.builds(
    Attempt,
    *[numbers] * 5,
    ended_at=st.none() | seconds,
    reason=st.sampled_from([None, "oom"]),
    message=st.none() | printable_text,
    holds=st.lists(printable_text, max_size=2).map(tuple),
    tails=st.none() | st.fixed_dictionaries({"stdout": st.tuples(numbers, printable_text)}),
)
string_maps = st.dictionaries(printable_text, printable_text, max_size=2)
launches = st.builds(Launch, st.lists(printable_text, max_size=2), string_maps, printable_text)
usage_maps = st.dictionaries(numbers, st.builds(wire.Use, numbers, numbers), max_size=2)
assignments = st.builds(wire.Assignment, attempts, st.none() | launches, st.booleans())
valid_messages = st.one_of(
    st.builds(wire.Hello, printable_text, printable_text, numbers, numbers, string_maps),
    st.builds(wire.Report, st.lists(attempts, max_size=2), seconds),
    st.builds(wire.Heartbeat, attempts=usage_maps, sent_at=seconds),
    st.builds(wire.Assignments, st.lists(assignments, max_size=2), st.lists(numbers, max_size=2)),
    st.builds(wire.ReadLog, numbers, numbers, st.just("stderr"), numbers),
)


@settings(seeded, max_examples=100)
@given(valid_messages, launches)
def test_valid_messages_and_records_round_trip(message, launch):
    decoder = wire.TO_SERVER if type(message) in get_args(wire.ToServer) else wire.TO_AGENT
    assert decoder.decode(msgspec.json.encode(message)) == message
    assert decode_record(Launch, json.loads(json.dumps(encode_record(launch)))) == launch
