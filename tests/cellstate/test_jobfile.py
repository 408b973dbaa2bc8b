import json

import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.jobfile import read_jobs
from cellsched.cellstate.spec import parse_jobs

JOB = "name: a\ncommand: echo é\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        documents, specs = read_jobs([path])
        assert parse_jobs(json.loads(json.dumps(documents))) == specs, "the server must agree"
        return specs

    return read


def test_defaults_follow_the_kind(read):
    batch, service = read(f"{JOB}---\nname: b\nkind: service\ncommand: [x]\n")
    assert (batch.scheduler, batch.priority, batch.count, batch.retries) == ("batch", 100, 1, 0)
    assert (batch.resources.cpu_millis, batch.resources.memory_bytes) == (1000, 1 << 30)
    assert (batch.command, service.command) == (["/bin/sh", "-c", "echo é"], ["x"])
    assert (service.scheduler, service.priority) == ("service", 200)


@pytest.mark.parametrize(
    "content",
    [
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\n{JOB}---\n# nothing more\n",
        f"{JOB}env:\nresources:\n  # cpu: 2\n",
        "- name: a\n  command: echo é",
        json.dumps({"name": "a", "command": "echo é"}, indent="\t"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == read(JOB)


def test_text_stays_as_typed_except_in_hints(read):
    (job,) = read(
        "name: 2024\ncommand: [sleep, 010, true]\ncount: 3\npriority: 7\n"
        "env: {V: 1.10, A: no, B: True, D: 2024-01-01}\nconstraints: {rack: 01}\n"
        "hints: {weight: 1.5, on: true, day: 2024-01-01}"
    )
    assert (job.name, job.command, job.count, job.priority) == (
        "2024",
        ["sleep", "010", "true"],
        3,
        7,
    )
    assert job.env == {"V": "1.10", "A": "no", "B": "True", "D": "2024-01-01"}
    assert job.constraints == {"rack": ["01"]}
    assert job.hints == {"weight": 1.5, "on": True, "day": "2024-01-01"}


def test_further_resources_and_ports_become_named_amounts(read):
    (job,) = read(f"{JOB}resources: {{gpu: .25, disk: 1G, tpu: 2}}\nports: [http, {{admin: 90}}]")
    assert job.asks == {"gpu": 250, "disk": 10**9, "tpu": 2, "port:*": 1, "port:90": 1}


def test_json_escapes_for_an_emoji_give_the_emoji(read):
    assert read(json.dumps({"name": "a", "command": ["🙂"]}))[0].command == ["🙂"]


def test_jobs_can_share_settings_by_merging(read):
    first, second = read("- &base {name: a, command: x, count: 2}\n- {<<: *base, name: b}")
    assert (first.name, second.name, second.count) == ("a", "b", 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\ncomand: x", r':2: Job "a": unknown key "comand". Did you mean "command"'),
        (f"{JOB}resources:\n  cpus: 1", r':4: .*"resources.cpus". Did you mean "cpu"'),
        (f"{JOB}resources:\n  mem: 512", r':4: .*Did you mean "memory"'),
        (f"{JOB}resources:\n  num_gpus: 1", r':4: .*Did you mean "gpu"'),
        (f"{JOB}resources:\n  scratch: 5Gi", r":4: .*a whole number"),
        (f"{JOB}resources:\n  gpu: 1.5", r":4: .*a share of one device"),
        (f"{JOB}ports: [8080]", r":3: .*give each port a name"),
        (f"{JOB}ports: {{a: 80, b: 80}}", r":3: .*same number"),
        (f"{JOB}max_per: {{machine: 0}}", r":3: .*max_per.machine"),
        (f"{JOB}gang: true\ncount: 1001", r"1 to 1,000"),
        (f"{JOB}kind: alloc", r'Move "command"'),
        (f"{JOB}within: pod\nconstraints: {{a: b}}", r'Move "constraints" to the alloc'),
        (f"{JOB}depends_on: b", r'Did you mean "after"'),
        (f"{JOB}env: {{PATH: '/opt/bin:$PATH'}}", r"does not expand \$PATH"),
        (f"{JOB}memory: 1Gi", r':3: .*belongs under "resources"'),
        (f"{JOB}resources:\n  memory: 512", r":4: .*Write 512Mi"),
        (f"{JOB}resources: {{cpu: 0}}", r":3: .*out of range"),
        (f"{JOB}resources:\n  memory:", r":4: .*resources.memory: the value is missing"),
        (f"{JOB}count: many", r":3: .*count: .*integer"),
        (f"{JOB}count: 2000000", r":3: .*1000000"),
        (f"{JOB}priority: prod", r'Did you mean "production"'),
        (f"{JOB}workdir: data", r":3: .*absolute path"),
        (f"{JOB}env: {{A: }}", r"env.A: the value is missing"),
        (f"{JOB}env: [A=1]", r"env: expected lines of the form key: value"),
        (f'{JOB}env: {{A: "\\0"}}', r"NUL"),
        (f"{JOB}hints: {{a: .nan}}", r"finite"),
        (f"{JOB}simulate: 1s", r"exclude each other"),
        (f"{JOB}name: b", r':3: found duplicate key "name"'),
        (f"{JOB}---\n{JOB}", r':4: Two jobs are named "a"'),
        (f"{JOB}resources:\n\tcpu: 1", r":4: .*tabs"),
        ("name: my job\ncommand: x", r":1: .*letters, digits"),
        ("name: a", r'"command" is missing'),
        ("command: x", r'"name" is missing'),
        ("name: a\ncommand: echo a: b", r":2: .*quote"),
        ("just words", r"key: value"),
        ("# nothing", r"holds no job"),
        (JOB.encode("latin-1"), r"UTF-8"),
        (f"{JOB}hints: &loop {{a: *loop}}", r"100 deep.*aliases"),
        ("[" * 2000, r"job.yaml:1: .*100 deep"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def create_map(count, value):
    return {f"k{index}": value for index in range(count)}


@pytest.mark.parametrize(
    ("create_keys", "limit"),
    [
        (lambda count: {"max_per": create_map(count, 1)}, 8),
        (lambda count: {"prefer": create_map(count, "x")}, 32),
        (lambda count: {"constraints": create_map(count, "x")}, 32),
        (lambda count: {"constraints": {"a": ["x"] * (count - 1)}, "prefer": {"a": "x"}}, 1000),
        (lambda count: {"labels": create_map(count, "x")}, 100),
        (lambda count: {"secrets": create_map(count, "x")}, 100),
        (lambda count: {"ports": create_map(count, 0)}, 32),
        (lambda count: {"resources": create_map(count, 1)}, 32),
        (lambda count: {"env": create_map(count, "")}, 4096),
        (lambda size: {"env": {"A": "x" * (size - 2)}}, 131_071),
        (lambda size: {"env": {"A" * size: ""}}, 1024),
        (lambda size: {"command": "x" * size}, 131_071),
        (lambda count: {"command": ["x"] + [""] * (count - 1)}, 32_768),
        (lambda size: {"kind": "service", "health": {"command": ["x" * size]}}, 16_384),
        (lambda size: {"workdir": "/" * size}, 4095),
        (lambda size: {"image": "/" * size}, 8192),
        (lambda size: {"image": "/", "volumes": "/" * size}, 4095),
        (lambda size: {"grace": "1s".rjust(size)}, 100),
    ],
    ids=range(18),
)
def test_spec_is_accepted_at_each_limit_and_rejected_above_it(create_keys, limit):
    job = {"name": "a", "command": "true"}
    assert len(parse_jobs([job | create_keys(limit)])) == 1
    with pytest.raises(InputError, match=f"limit .*{limit:,}"):
        parse_jobs([job | create_keys(limit + 1)])


@pytest.mark.parametrize(
    "create_keys",
    [
        lambda text: {text: 1},
        lambda text: {"priority": text},
        lambda text: {"timeout": text},
        lambda text: {"labels": {text: "x"}},
        lambda text: {"resources": {text: 1}},
    ],
    ids=range(5),
)
def test_error_message_does_not_repeat_oversized_input(create_keys):
    with pytest.raises(InputError) as raised:
        parse_jobs([{"name": "a", "command": "true"} | create_keys("x" * 100_000)])
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize("key", ["after", "spread", "workdir"])
def test_lone_surrogate_is_rejected(key):
    with pytest.raises(InputError):
        parse_jobs([{"name": "a", "command": "true", key: "/\ud800"}])
