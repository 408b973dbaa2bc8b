"""Reads what should be on each machine, for the agents."""

import math
from collections.abc import Collection
from typing import Any

from asyncpg import Record
from sqlalchemy import Integer, and_, any_, bindparam, case, false, func, literal, select
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from cellsched.cellstate.attempts import ANYTHING, GRACE_SECONDS_MAX, Attempt, Launch
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.sealing import Seal
from cellsched.cellstate.shape import DISK, DYNAMIC_PORTS, devices_in
from cellsched.cellstate.store.database import Database
from cellsched.cellstate.store.query import Query
from cellsched.cellstate.store.tables import job, job_spec, machine, placement, secret
from cellsched.cellstate.stored_spec import fill_defaults
from cellsched.cellstate.wire import Assignment, Hello

Specs = dict[int, dict[str, Any]]

_OF_AN_ATTEMPT = "id", "job_id", "index", "cpu_millis", "memory_bytes", "priority"
_THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT"
_ids = any_(bindparam("ids", type_=ARRAY(Integer)))
_to_launch = and_(placement.c.started_at.is_(None), placement.c.stop_reason.is_(None))
_is_first = func.row_number().over(partition_by=(placement.c.job_id, _to_launch)) == 1
_spec = select(
    job_spec.c.spec.op("-", return_type=JSONB)(literal("hints")).concat(
        func.jsonb_build_object(
            literal("run_as"),
            job_spec.c.run_as,
            literal("rendezvous"),
            job.c.rendezvous,
            literal("team"),
            job.c.team,
            literal("run"),
            job.c.run,
        )
    )
).where(job_spec.c.job_id == placement.c.job_id, job.c.id == placement.c.job_id)
_is_drain_overdue = select(machine.c.drain_deadline <= func.now()).where(
    machine.c.id == placement.c.machine_id
)
_is_drained = case(
    (placement.c.stop_reason.is_(None), false()),
    else_=(placement.c.stop_reason == "drained") | _is_drain_overdue.scalar_subquery(),
)
# One statement, so that a placement never meets the spec of a later update. A spec may be large,
# so it comes on only one of its job's rows.
_PLACEMENTS = Query(
    select(placement, case((and_(_to_launch, _is_first), _spec.scalar_subquery())).label("spec"))
    .add_columns(_is_drained.label("is_drained"))
    .where(placement.c.machine_id == _ids, ~placement.c.is_alloc)
    .order_by(placement.c.id)
)
_SECRETS = Query(
    select(secret.c.name, secret.c.sealed).where(
        secret.c.team == bindparam("team"), secret.c.name == any_(bindparam("names"))
    )
)
_AGENTS = Query(
    select(machine.c.id, machine.c.agent_id).where(
        machine.c.id == _ids, (machine.c.state == "ready") | machine.c.problem.is_not(None)
    )
)


async def placements_on(
    database: Database, machine_ids: Collection[int]
) -> tuple[list[Record], Specs]:
    """With the specs, by job id, of those that have yet to start."""
    rows = await _PLACEMENTS(database, ids=machine_ids) if machine_ids else []
    return rows, {row["job_id"]: fill_defaults(row["spec"]) for row in rows if row["spec"]}


async def agents_of(database: Database, machine_ids: Collection[int]) -> dict[int, str]:
    """For those of the machines that are connected: the agent that each belongs to."""
    rows = await _AGENTS(database, ids=machine_ids) if machine_ids else []
    return {row["id"]: row["agent_id"] for row in rows}


async def add_secrets(database: Database, seal: Seal, specs: Specs) -> None:
    """Into each spec's environment; or where one cannot be had, a refusal to start."""
    for spec in specs.values():
        if "secrets" in spec and "command" in spec:
            team, wanted = spec["team"], spec["secrets"]
            rows = await _SECRETS(database, team=team, names=list(wanted.values()))
            try:
                values = {name: seal.open(team, name, sealed) for name, sealed in rows}
                spec["env"] |= {variable: values[name] for variable, name in wanted.items()}
            except KeyError as missing:
                spec["refusal"] = f"Secret {missing} is gone. Set it with `cellsched secret set`."
            except CellError as error:
                spec["refusal"] = str(error)


def orders(row: Record) -> tuple[bool, bool]:
    """Whether a placement is to stop, and whether it has been evicted or drained."""
    return row["stop_reason"] is not None, row["evicted_by"] is not None or bool(row["is_drained"])


def assignment(row: Record, specs: Specs, agent: Hello) -> Assignment:
    stop, evicted = orders(row)
    spec = None if stop or row["started_at"] else specs[row["job_id"]]
    holds = tuple(name for name in row["holds"] or () if name != DYNAMIC_PORTS)
    health = spec and spec.get("health")
    attempt = Attempt(
        **{key: row[key] for key in _OF_AN_ATTEMPT},
        holds=holds if row["alloc_id"] is None else (ANYTHING,),
        at_most_once=bool(spec and spec["at_most_once"]),
        disk_bytes=(row["asks"] or {}).get(DISK),
        check=health | {"port": (row["ports"] or {}).get(health.get("port"))} if health else None,
    )
    launch = _launch(row, spec, agent) if spec else None
    if spec and (missing := set(spec.get("required_capabilities", ())) - agent.capabilities):
        # The agent was replaced by an older one after the commit.
        message = f'The agent on {agent.name} does not support "{min(missing)}".'
        launch = Launch(None, {}, spec["run_as"], refusal=("lost", message))
    return Assignment(attempt, launch, stop, evicted)


def _launch(row: Record, spec: dict[str, Any], agent: Hello) -> Launch:
    identity = {
        "CELLSCHED_JOB": spec["name"],
        "CELLSCHED_TASK_INDEX": str(row["index"]),
        "CELLSCHED_TASK_COUNT": str(spec["count"]),
        "CELLSCHED_ATTEMPT": str(row["attempt"]),
        "CELLSCHED_RUN": str(spec["run"]),
        "CELLSCHED_MACHINE": agent.name,
        "CELLSCHED_ADDRESS": agent.address,
        "CELLSCHED_CPU_MILLIS": str(row["cpu_millis"]),
        "CELLSCHED_MEMORY_BYTES": str(row["memory_bytes"]),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices_in(row["gpus"] or 0))),
        **_port_variables("PORT", row["ports"]),
    }
    if row["gpus"]:  # or CUDA would count the fastest first
        identity["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if gang := spec["rendezvous"]:
        identity["CELLSCHED_PEERS"] = ",".join(gang["peers"])
        identity["CELLSCHED_LEADER_HOST"] = gang["peers"][0]
        identity |= _port_variables("CELLSCHED_LEADER_PORT", gang["leader_ports"])
    thread_counts = dict.fromkeys(_THREAD_VARIABLES, str(math.ceil(row["cpu_millis"] / 1000)))
    return Launch(
        command=spec.get("command"),
        env=thread_counts | spec["env"] | identity,
        user=spec["run_as"],
        team=spec["team"],
        workdir=spec.get("workdir"),
        timeout_seconds=spec.get("timeout_seconds"),
        grace_seconds=min(spec["grace_seconds"], GRACE_SECONDS_MAX),
        max_processes=spec["max_processes"],
        kill_mode=spec["kill_mode"],
        umask=int(spec["umask"], 8),
        rlimits=spec["rlimits"] or None,
        simulate_seconds=spec.get("simulate_seconds"),
        secret_names=tuple(spec.get("secrets", ())),
        chosen_ports=tuple(
            row["ports"][name] for name, fixed in spec["ports"].items() if not fixed
        ),
        image=spec["image"] | {"key": spec["image_key"]} if "image" in spec else None,
        volumes=tuple(spec.get("volumes", ())),
        refusal=("start_failed", spec["refusal"]) if "refusal" in spec else None,
    )


def _port_variables(prefix: str, ports: dict[str, int] | None) -> dict[str, str]:
    named = (ports or {}).items()
    return {f"{prefix}_{name.upper().replace('-', '_')}": str(port) for name, port in named}
