import gzip
import math

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.lab import compare
from cellsched.lab.traces import read_machines, read_trace
from cellsched.lab.traces.items import TraceJob
from cellsched.schedulers.batch import Batch

GI, MI = 1 << 30, 1 << 20
CSV = "submit,duration,tasks,cpu,memory\n10,90.5,4,0.5,1.5Gi\n12.5,2m,1,2,512Mi\n"
SWF = """\
; MaxProcs: 8
1 100 5 60 4 -1 -1 6 300 -1 1 1 1 -1 -1 -1 -1 -1
2 130 0 10 2 -1 -1 -1 -1 2048 1 1 1 -1 -1 -1 -1 -1
3 140 0 -1 2 -1 -1 2 -1 -1 5 1 1 -1 -1 -1 -1 -1
4 150 0 10 -1 -1 -1 -1 -1 -1 5 1 1 -1 -1 -1 -1 -1
"""


@pytest.fixture
def file(tmp_path):
    def write(content, name="trace"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        CSV + "Total,210.5,5,2.5,2Gi\n",
        CSV.replace("\n", ",7\n").replace("memory,7", "memory,id"),
        CSV.replace(",", ", ").replace("submit", "Submit").replace("cpu", "CPU"),
        "Jobs of March,,,,\n,,,,\n" + CSV + ",,,,\n\n",
        CSV.replace("\n", ",\n"),
        '"' + CSV.strip().replace(",", '","').replace("\n", '"\n"') + '"',
        'note,duration,submit,tasks,cpu,memory\n"a,\nb",120,12.5,1.0,2,512Mi\n,90.5,10,4,500m,1.5Gi',
        CSV.replace("10,", "2026-01-31 09:00:00,").replace("12.5,", "2026-01-31T09:00:02.5,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(file, content):
    trace = read_trace(file(content), "csv")
    assert trace.jobs == [
        TraceJob(0, 90.5, 4, 500, 1.5 * GI),
        TraceJob(2.5, 120, 1, 2000, 512 * MI),
    ]
    assert not trace.skipped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("90.5", '"1,234"'), r":2: duration: .*thousands or a fraction"),
        (CSV.replace("90.5", "90,5"), r":2: this row has 6 cells"),
        (CSV.replace("10,", "01/02/2026,"), r":2: submit: .*not a time"),
        (CSV.replace("512Mi", "512"), r":3: memory: .*no unit"),
        (CSV.replace(",4,", ",1.5,"), r":2: tasks: .*whole number"),
        (CSV.replace("1.5Gi", '"1.5Gi'), r"unclosed quote"),
        (CSV.replace(",", ";").replace("90.5", "5.400"), r"thousands or a fraction"),
        ("submit,duration\n46053.375,1\n46054.5,1", r"spreadsheet's date"),
        (CSV.replace("10,", "2026-01-31,"), r"both dates and seconds"),
        (CSV.replace("memory", "mem"), r'Did you mean "memory"'),
        (CSV.replace("cpu", "cpus"), r'column "cpus". Did you mean "cpu"'),
        (CSV.replace("memory", "gpus"), r'column "gpus". Did you mean "gpu"'),
        ("submit,duration,gpu\n0,1,1.5", r":2: gpu: .*whole and a shared GPU"),
        ("submit,duration,gang\n0,1,maybe", r":2: gang: .*not a boolean"),
        ("submit,duration,priority\n0,1,400", r":2: priority: .*0 to 399"),
        ("submit,duration,team\n0,1,a b", r":2: team: .*not allowed as a name"),
        (CSV.replace("memory", "cpu"), r'two columns named "cpu"'),
        (CSV.replace("submit", "when"), r"header that names submit, duration"),
        (CSV.encode("utf-16"), r"not UTF-8"),
        ("submit,duration\n1,\n", r"holds no job. Skipped 1: no duration"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(file, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(file(content), "csv")


def test_swf_gzipped_or_not(file):
    packed = gzip.compress(SWF.encode())
    for path in (file(SWF), file(packed, "trace.gz")):
        trace = read_trace(path, "swf")
        assert trace.jobs == [
            TraceJob(0, 60, 6, 1000, MI, "batch", 300, gang=True),
            TraceJob(30, 10, 2, 1000, 2 * MI, gang=True),
        ]
        assert trace.skipped == {"unknown submit or run time": 1, "no size": 1}
        assert [each.cpu_millis for each in read_machines(path, "swf")] == [1000] * 8
    with pytest.raises(InputError, match="Cannot read"):
        read_trace(file(packed[:-20], "cut.gz"), "swf")


@pytest.mark.parametrize("summary_run_time", [None, 90, -1])
def test_swf_partial_executions_are_one_job(file, summary_run_time):
    summary = [(1, 100, summary_run_time, 1)] if summary_run_time else []
    records = [*summary, (1, 100, 20, 2), (2, 110, 5, 1), (1, 100, 30, 2), (1, -1, 40, 3)]
    content = "".join(
        f"{job_number} {submit} 0 {run} 4 -1 -1 4 -1 -1 {status}" + " -1" * 7 + "\n"
        for job_number, submit, run, status in records
    )
    trace = read_trace(file(content), "swf")
    assert [job[:3] for job in trace.jobs] == [(0, 90, 4), (10, 5, 4)]
    assert not trace.skipped


def test_swf_with_used_memory_dependency_latin1_comment_and_only_max_nodes(file):
    content = "; Acknowledge: Jörg\n; MaxNodes: 3\n2 0 0 9 1 -1 4096 1 -1 -1 1 1 1 1 1 1 1 0\n"
    path = file(content.encode("latin-1"))
    trace = read_trace(path, "swf")
    assert (trace.jobs[0].memory_bytes, trace.unused.columns) == (4 * MI, {"preceding job number"})
    assert len(read_machines(path, "swf")) == 3


def test_optional_csv_columns_reach_the_policy_and_unused_columns_are_named(file):
    jobs = {}

    class Recording(Batch):
        def place(self, job, cell, context):
            jobs[job.id] = job
            super().place(job, cell, context)

    content = (
        "submit,duration,tasks,gpu,gang,priority,team,estimate,user\n"
        "0,9,2,8,TRUE,production,vision,2m,ann\n1,9,1,,,,,,bob\n2,9,1,0.5,0,0,,-1,bob\n"
    )
    experiment = {
        "cell": {"machines": 3, "gpus": 8},
        "workloads": {"w": {"trace": file(content), "format": "csv", "team": "other"}},
        "schedulers": {"w": {"policy": Recording}},
        "teams": {"vision": {"weight": 2}},
    }
    assert compare(experiment, seeds=1).notes == ["trace: 3 jobs; unused columns: user."]
    assert [
        (j.gpu_millis, j.gang, j.priority, j.shape.production, j.team, j.timeout_seconds)
        for j in jobs.values()
    ] == [
        (8000, True, 200, True, "vision", 120),
        (0, False, 100, False, "other", None),
        (500, False, 0, False, "other", None),
    ]
    with pytest.raises(InputError, match=r'No workload has team "visoin". Did you mean "vision"'):
        compare(experiment | {"teams": {"visoin": {}}}, seeds=1)


def test_google_2011_names_what_it_does_not_simulate(file):
    unused = read_trace(file("0,,1,0,,0,u,0,2,0.25,0.125,0.01,1\n"), "google-2011").unused
    assert (unused.resources, unused.columns) == ({"disk"}, {"different machines restriction"})


def test_google_2011_saved_with_decimal_points_and_trailing_delimiters(file):
    events = (0, 0), (2, 1), (7, 4)
    rows = [f"{(600 + s) * 10**6},,1,0,,{e}.0,u,3.0,9.0,0.25,0.125,0,0,\n" for s, e in events]
    expected = [TraceJob(0, 5, 1, 16_000, 32 * GI, "service")]
    assert read_trace(file("".join(rows)), "google-2011").jobs == expected


def test_openb_drops_no_gpu(file):
    trace = read_trace(file("name,cpu_milli,memory_mib,gpu_milli,phase\nname,1,1,460,x\n"), "openb")
    assert ([job.gpu_millis for job in trace.jobs], trace.unused.columns) == ([460], {"phase"})
    with pytest.raises(InputError, match=r'column "gpus". Did you mean "gpu"'):
        read_machines(file("sn,cpu_milli,memory_mib,gpus\nn,8000,1024,2\n"), "openb")


def test_a_window_of_a_trace_is_replayed_faster_until_its_last_job_ends(file):
    source = {"trace": file(SWF), "format": "swf"}
    (run,) = compare(
        {
            "cell": source,
            "workloads": {"w": source | {"start": "10s", "speedup": 10}},
            "schedulers": {"w": {"job_time": "1s", "task_time": "0s"}},
            "seeds": 1,
        }
    ).per_seed
    assert (run["tasks_placed"], run["busyness"]) == (2, 1 / (2 + 1 + 1))


def test_google_2011(file):
    def events(job, task, *timed, size="0.25,0.125", kind="0,2"):
        return [
            (s, f"{s and (600 + s) * 10**6},,{job},{task},,{e},u,{kind},{size},0,0\n")
            for s, e in timed
        ]

    rows = [
        *events(1, 0, (0, 0), (0, 1), kind="3,9"),
        *events(2, 0, (10, 0), (12, 1), (22, 4)),
        *events(2, 1, (10, 0), (12, 1), (42, 3), (43, 0), (44, 1), (100, 4)),
        *events(3, 0, (20, 0), (21, 5)),
        *events(4, 0, (20, 0), size=","),
    ]
    trace = read_trace(
        file("".join(row for _, row in sorted(rows, key=lambda r: r[0]))), "google-2011"
    )
    assert trace.jobs == [
        TraceJob(0, 100, 1, 16_000, 32 * GI, "service"),
        TraceJob(10, 20, 2, 16_000, 32 * GI),
    ]
    assert trace.skipped == {"a task that ended before it ran": 1, "a task with no size": 1}
    machines = read_machines(file("0,5,0,p,0.5,0.25\n0,6,0,p,,\n9,5,1,p,0.5,0.25\n"), "google-2011")
    assert [(each.cpu_millis, each.memory_bytes) for each in machines] == [(32_000, 64 * GI)]


def test_openb_with_and_without_times(file):
    header = "name,cpu_milli,memory_mib,num_gpu,qos,creation_time,deletion_time,scheduled_time\n"
    trace = read_trace(file(header + "a,500,1024,1,LS,5,65,15\nb,2000,0,0,BE,7,9,\n"), "openb")
    assert trace.jobs == [
        TraceJob(0, 50, 1, 500, GI, "service", gpu_millis=1000),
        TraceJob(2, 2, 1, 2000, MI),
    ]
    pods = (
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\na,1,1,1,460,T4|G2\nb,1,1,4,1000,\n"
    )
    assert [job[-2:] for job in read_trace(file(pods), "openb").jobs] == [
        (460, (("model", ("T4", "G2")),)),
        (4000, ()),
    ]
    (timeless,) = read_trace(file("name,cpu_milli,memory_mib\na,500,1024\nb,,\n"), "openb").jobs
    assert timeless.seconds == math.inf
    (node,) = read_machines(file("sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,2,T4\n"), "openb")
    assert node[2:7] == (8000, GI, {"model": "T4"}, False, {"gpu:0": 1000, "gpu:1": 1000})


def test_sacct(file):
    day = "2026-03-01T10:00"
    trace = read_trace(
        file(
            "JobID|Submit|Start|End|Elapsed|NNodes|NCPUS|ReqMem|Timelimit|JobName\n"
            f'7|{day}:00|{day}:05|{day}:59|1-00:00:01|2|8|16G|UNLIMITED|"odd\n'
            f"7.batch|{day}:05|{day}:05|{day}:59|00:00:54|1|4|||batch\n"
            f"8_[1-3,9]|{day}:10|{day}:10|{day}:20|00:10|1|2|500Mc|30:00|a|b\n"
            f"9|{day}:20|Unknown|Unknown|00:00:00|1|1|1Gn|30:00|queued\n"
            f"10|{day}:20|{day}:21|Unknown|00:00:09|1|1|1Gn|30:00|running\n"
        ),
        "sacct",
    )
    element = TraceJob(10, 10, 1, 2000, 1000 * MI, "batch", 1800)
    assert trace.jobs == [TraceJob(0, 86401, 2, 4000, 8 * GI, gang=True), *[element] * 4]
    assert trace.skipped == {"a step of a job": 1, "never started": 1, "no end or elapsed time": 1}
