"""The output formats and columns of Slurm's `sacct`."""

import json

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.lab.traces import read_trace
from cellsched.lab.traces.items import TraceJob

GI, MI = 1 << 30, 1 << 20
TIME, EPOCH_SECONDS = "2026-03-01T08:00:00", 1772352000
RECORD = {
    "JobID": "7",
    "JobName": "train",
    "Submit": TIME,
    "Elapsed": "01:00:00",
    "Constraints": "",
    "Timelimit": "02:00:00",
    "AllocTRES": "billing=8,cpu=8,gres/gpu=4,mem=16G,node=2",
}
EXPECTED_JOB = TraceJob(0, 3600, 2, 4000, 8 * GI, "batch", 7200, gang=True, gpu_millis=2000)


@pytest.fixture
def read_sacct(tmp_path):
    def read(content):
        (tmp_path / "sacct.log").write_text(content, "utf-8", "surrogateescape")
        return read_trace(tmp_path / "sacct.log", "sacct")

    return read


def format_records(*records, delimiter="|", end=""):
    lines = records[0].keys(), *(record.values() for record in records)
    return "".join(delimiter.join(line) + end + "\n" for line in lines)


def format_fixed_width(record, width):
    def format_cell(text):
        data = text.encode()
        return (data[: width - 1] + b"+" if len(data) > width else data.rjust(width)).decode()

    lines = record.keys(), ["-" * width] * len(record), record.values()
    return "".join(" ".join(map(format_cell, line)) + " \n" for line in lines)


def format_json(limit):
    tres = [
        {"type": "cpu", "name": "", "count": 8},
        {"type": "mem", "name": None, "count": 16384},
        {"type": "energy", "name": "", "count": -2},
        {"type": "node", "name": "", "count": 2},
        {"type": "gres", "name": "gpu", "count": 4},
    ]
    times = {"submission": EPOCH_SECONDS, "start": EPOCH_SECONDS, "end": EPOCH_SECONDS + 3600}
    times |= {"elapsed": 3600, "limit": limit}
    job = {"job_id": 7, "time": times, "tres": {"allocated": tres, "requested": tres}}
    pending_job = job | {"job_id": 8, "time": times | {"start": 0, "end": 0, "elapsed": 0}}
    return json.dumps({"meta": {}, "jobs": [job, pending_job]}, indent=2)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(format_records(RECORD), id="parsable2"),
        pytest.param(format_records(RECORD, end="|"), id="parsable"),
        *(
            pytest.param(format_records(RECORD, delimiter=delimiter), id=f"delimiter {delimiter}")
            for delimiter in (",", ";", "\t", "^", "@@")
        ),
        pytest.param(format_fixed_width(RECORD | {"JobName": "größe ä"}, 45), id="fixed width"),
        pytest.param(format_json(120), id="json 21.08"),
        pytest.param(format_json({"set": True, "infinite": False, "number": 120}), id="json 23.02"),
        pytest.param(format_records(RECORD | {"Submit": str(EPOCH_SECONDS)}), id="epoch"),
        pytest.param(format_records(RECORD | {"Timelimit": "", "TimelimitRaw": "120"}), id="raw"),
        pytest.param(format_records(RECORD) * 2, id="overlapping exports"),
    ],
)
def test_each_output_format_gives_the_same_job(read_sacct, content):
    assert read_sacct(content).jobs == [EXPECTED_JOB]


@pytest.mark.parametrize(
    "name", ["a|b", "a || b |", '"quoted', "#1", "total", "JobName", "two\nlines", "caf\udce9"]
)
@pytest.mark.parametrize("index", [0, 1, 6])
def test_job_name_does_not_change_the_job(read_sacct, name, index):
    cells = [item for item in RECORD.items() if item[0] != "JobName"]
    cells.insert(index, ("JobName", name))
    record = dict(cells) | {"Constraints": "intel|amd"}
    content = format_records(record, record | {"JobID": "8"})
    assert read_sacct(content).jobs == [EXPECTED_JOB] * 2


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"NCPUS": "2", "ReqMem": "2147484648Mn", "ReqTRES": "mem=2000M"}, (1, 2000, 2000 * MI, 0)),
        ({"NCPUS": "2", "ReqMem": "2147484648Mn"}, (1, 2000, 2000 * MI, 0)),
        ({"NCPUS": "2", "ReqMem": "0.50P"}, (1, 2000, 1 << 49, 0)),
        ({"AllocTRES": "cpu=2,mem=0.25P"}, (1, 2000, 1 << 48, 0)),
        ({"ReqTRES": "gres/gpu=1,mem=1G", "AllocTRES": "cpu=2,mem=2G"}, (1, 2000, 2 * GI, 1000)),
        ({"AllocTRES": "cpu=2,gres/gpu:a100=2,gres/gpu=2"}, (1, 2000, MI, 2000)),
        ({"AllocTRES": "cpu=2,gres/gpu:a100=2,gres/gpu:t4=1,node=2"}, (2, 1000, MI, 2000)),
        ({"ReqCPUS": "4", "ReqNodes": "2"}, (2, 2000, MI, 0)),
    ],
)  # fmt: skip
def test_resources_are_read_from_each_source(read_sacct, columns, expected):
    [job] = read_sacct(format_records({"Submit": TIME, "Elapsed": "00:10"} | columns)).jobs
    assert (job.tasks, job.cpu_millis, job.memory_bytes, job.gpu_millis) == expected


def test_unused_columns_and_resources_are_named(read_sacct):
    tres = "billing=1,cpu=1,gres/gpu:t4=1,gres/shard=2,license/ansys=1"
    unused = read_sacct(format_records(RECORD | {"AllocTRES": tres}, end="|")).unused
    assert unused.columns == {"jobname", "constraints"}
    assert unused.resources == {"gres/gpu:t4", "gres/shard", "license/ansys"}


def test_steps_without_job_id_and_unfinished_jobs_are_skipped(read_sacct):
    record = {key: RECORD[key] for key in RECORD if key != "JobID"}
    record |= {"ReqTRES": "cpu=8", "State": "COMPLETED"}
    step = record | {"Timelimit": "", "ReqTRES": ""}
    cancelled = record | {"Elapsed": "00:00:00", "AllocTRES": "", "State": "CANCELLED by 1"}
    trace = read_sacct(format_records(record, step, cancelled, record | {"State": "RUNNING"}))
    assert trace.jobs == [EXPECTED_JOB]
    assert trace.skipped == {"a step of a job": 1, "never started": 1, "no end or elapsed time": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_fixed_width(RECORD, 19), r":3: sacct truncated alloctres"),
        (format_records(RECORD | {"Submit": "Ystday 12:00"}), r":2: submit: .*SLURM_TIME_FORMAT"),
        (format_records(RECORD | {"AllocTRES": "cpu"}), r":2: alloctres: .*not a TRES entry"),
        (
            format_records(RECORD | {"AllocTRES": "cpu=1|x"}),
            r":2: this row has 8 cells for 7 columns",
        ),
        ('{"jobs": [{}]}', r"not the output of `sacct --json`"),
        ("JobID|State\n1|COMPLETED\n", r"header that names Submit"),
    ],
)
def test_unreadable_output_is_refused_with_the_cause(read_sacct, content, message):
    with pytest.raises(InputError, match=message):
        read_sacct(content)
