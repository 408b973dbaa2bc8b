"""The pages of the cell as a whole, and of its machines."""

from collections import defaultdict
from typing import Annotated

from asyncpg import Record
from fastapi import APIRouter, Query, Request, Response

from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.errors import NotFoundError
from cellsched.cellstate.store import cell, obstacles, search
from cellsched.cellstate.store.samples import Sample
from cellsched.server import cell_api
from cellsched.server.requests import Cell, Who
from cellsched.server.web.charts import History, Window
from cellsched.server.web.machine_map import BLOCK_SIZE, SHADES, Resource, draw_map
from cellsched.server.web.rendering import number, percent, render

router = APIRouter()

_RESOURCES = {"cpu": "CPU", "memory": "Memory", "gpu": "GPU"}


@router.get("/")
async def cell_page(
    request: Request, services: Cell, window: Window = "5m", by: Resource = "cpu"
) -> Response:
    history = await History.read(services.pool, window)
    samples = history.samples
    levels = samples[-1].levels if samples else defaultdict(int)
    resources = {key: name for key, name in _RESOURCES.items() if levels[key] or key != "gpu"}
    use = {name: [_share(each, key) for each in samples] for key, name in resources.items()}
    tasks = {
        "Placed": [each.placed_tasks for each in samples],
        "Waiting": [each.levels["pending"] for each in samples],
    }
    return render(
        request,
        "cell",
        window=window,
        by=by,
        levels=levels,
        resources=resources,
        use=history.chart(use, percent, top_min=1),
        tasks=history.chart(tasks, number, top_min=10),
        map=draw_map(await search.machine_loads(services.pool), by),
        shades=SHADES,
    )


def _share(sample: Sample, resource: str) -> float | None:
    capacity = sample.levels[resource]
    return sample.levels[f"{resource}_used"] / capacity if capacity else None


@router.get("/machines")
async def machines_page(
    request: Request,
    services: Cell,
    q: str = "",
    show: search.MachineFilter = "all",
    first: Annotated[str, Query(pattern=r"^[^\x00]*$")] = "",
) -> Response:
    wanted = search.Search.parse(q)
    found = await search.search_machines(services.pool, wanted, show, first, BLOCK_SIZE + 1)
    following = found.pop().name if len(found) > BLOCK_SIZE else None
    page = {"q": q, "show": show, "first": first, "following": following}
    return render(request, "machines", machines=found, **page)


@router.get("/machines/{name:path}")
async def machine_page(request: Request, caller: Who, name: str) -> Response:
    pool = caller.services.pool
    row, tenants = await obstacles.find_drain(pool, name)
    if not (row and (found := await cell.list_machines(pool, [name]))):
        raise NotFoundError(f'There is no machine "{name}".')
    sees_blockers = row["drain_deadline"] and caller.identity.may_act_as(Role.ADMIN)
    return render(
        request,
        "machine",
        machine=found[0],
        address=row["address"],
        tenants=_by_job(tenants, caller.identity),
        blockers=(await cell_api.drain_status(name, caller)).blockers if sees_blockers else [],
    )


def _by_job(tenants: list[Record], reader: Identity) -> dict[tuple[str, str], list[Record]]:
    """By team and job. Those of a team that the reader may not see are one job without a name."""
    groups = defaultdict(list)
    for row in sorted(tenants, key=lambda row: (row["team"] != reader.team, row["job_id"])):
        is_named = row["team"] == reader.team or reader.may_act_as(Role.ADMIN)
        groups[row["team"], row["name"] if is_named else ""].append(row)
    return groups
