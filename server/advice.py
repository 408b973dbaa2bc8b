"""What a submitter is told about jobs that may not run, or could never fit."""

import time
from collections.abc import Mapping, Sequence

from cellsched.cellstate.bands import band_of
from cellsched.cellstate.delta import Delta
from cellsched.cellstate.errors import InputError
from cellsched.cellstate.machine_table import MachineTable
from cellsched.cellstate.records import Job
from cellsched.cellstate.shape import Constraints, as_constraints
from cellsched.cellstate.snapshot import Snapshot
from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.store.cell import list_secrets
from cellsched.cellstate.store.database import Pool
from cellsched.cellstate.store.deltas import read_away_machines
from cellsched.cellstate.store.obstacles import find_alloc, find_guests
from cellsched.cellstate.stored_spec import list_capabilities
from cellsched.cellstate.units import format_size
from cellsched.server import fit
from cellsched.server.cell_copy import CellCopy
from cellsched.server.loop_budget import LoopBudget

_CACHE_SECONDS = 2.0
_EXPLAINED_MAX = 100


class Advisor:
    def __init__(self, pool: Pool, cell: CellCopy, loop_budget: LoopBudget) -> None:
        self._pool, self.cell, self._loop_budget = pool, cell, loop_budget
        self._sizes: dict[tuple[Constraints, bool], list[tuple[int, int]]] = {}
        self._sizes_of = MachineTable()

    async def warnings(self, specs: Sequence[JobSpec], team: str) -> list[str | None]:
        """For each job, why it could never be placed. Raises if it may not be submitted."""
        await self._require_secrets(specs, team)
        # An old copy may say "fits", but only a current one may say "does not".
        is_recent = time.monotonic() < self.cell.read_at + _CACHE_SECONDS
        if is_recent and await self._check_all_fit(specs, team):
            return [None] * len(specs)
        allocs = {spec.name: spec for spec in specs if spec.kind == "alloc"}
        warnings: dict[str, str | None] = {}
        misfits = []
        # The lock is not held: each job is checked in one step, and nothing is claimed.
        await self.cell.catch_up()
        cell = self.cell.last_seen
        for spec in specs:
            await self._loop_budget.acquire()
            if spec.within:
                warnings[spec.name] = await self._unhoused(spec, team, allocs.get(spec.within))
            elif not self._plainly_fits(spec, team):
                job = _as_job(spec, team, cell)
                if refusal := fit.band_refusal(job, cell.quotas):
                    raise InputError(refusal)
                shortage = fit.quota_shortage(job, cell.quotas, ever=True)
                if not shortage and not fit.could_hold(job, cell):
                    misfits.append(job)
                warnings[spec.name] = shortage or await self._squeezed_guest(spec, team)
        warnings |= await self._explain(misfits, cell)
        return [warnings.get(spec.name) for spec in specs]

    async def _check_all_fit(self, specs: Sequence[JobSpec], team: str) -> bool:
        for spec in specs:
            await self._loop_budget.acquire()  # each distinct constraint scans the machines
            if not self._plainly_fits(spec, team):
                return False
        return True

    async def _explain(self, misfits: Sequence[Job], cell: Snapshot) -> dict[str, str]:
        """By name, for those that no machine could hold even once the absent ones are back."""
        present = await self.with_away_machines(cell) if misfits else cell
        warnings: dict[str, str] = {}
        for job in misfits:
            await self._loop_budget.acquire()
            if len(warnings) < _EXPLAINED_MAX:
                warnings |= {job.name: why} if (why := fit.misfit(job, present)) else {}
            elif present is cell or not fit.could_hold(job, present):
                warnings[job.name] = f'Job "{job.name}" fits no machine. See `cellsched why`.'
        return warnings

    async def _squeezed_guest(self, spec: JobSpec, team: str) -> str | None:
        guests = await find_guests(self._pool, team, spec.name) if spec.kind == "alloc" else []
        problems = (unhoused(g["name"], spec.name, dict(g), spec.shape()._asdict()) for g in guests)
        return next(filter(None, problems), None)

    async def _require_secrets(self, specs: Sequence[JobSpec], team: str) -> None:
        wanted = {
            name: (spec.name, variable)
            for spec in specs
            if spec.secrets
            for variable, name in spec.secrets.items()
        }
        known = {each.name for each in await list_secrets(self._pool, team)} if wanted else ()
        for name in wanted.keys() - known:
            job, variable = wanted[name]  # the name may be a value, given in the wrong place
            raise InputError(
                f'Job "{job}" fills {variable} from a secret that team "{team}" does not have. '
                "Give a name from `cellsched secret list`, or add it: `cellsched secret set NAME`."
            )

    async def with_away_machines(self, cell: Snapshot) -> Snapshot:
        """Their agents are likely to be back in a moment."""
        machines = {each.id: each for each in await read_away_machines(self._pool)}
        if not machines:
            return cell
        machines |= {each.id: each for each in cell.machines.table.machines}
        (present := Snapshot()).apply(Delta.of(list(machines.values())))
        return present

    def _plainly_fits(self, spec: JobSpec, team: str) -> bool:
        cell, size = self.cell.last_seen, spec.resources
        if spec.asks or spec.gang or spec.within or spec.kind == "alloc" or list_capabilities(spec):
            return False
        band, table = band_of(spec.priority), cell.machines.table
        needs = {"cpu": size.cpu_millis, "memory": size.memory_bytes}
        limits = cell.quotas.limits.get((team, band), {})
        is_over_quota = any(amount > limits.get(name, amount) for name, amount in needs.items())
        if is_over_quota or band not in cell.quotas.team(team).bands:
            return False
        if self._sizes_of is not table or len(self._sizes) > 1000:
            self._sizes_of, self._sizes = table, {}
        key = as_constraints(spec.constraints), spec.simulate_seconds is not None
        if key not in self._sizes:
            rows = table.matching(*key)
            columns = table.cpu_millis[rows].tolist(), table.memory_bytes[rows].tolist()
            self._sizes[key] = sorted(set(zip(*columns, strict=True)), reverse=True)
        return any(
            cpu >= size.cpu_millis and memory >= size.memory_bytes
            for cpu, memory in self._sizes[key]
        )

    async def _unhoused(self, spec: JobSpec, team: str, given: JobSpec | None) -> str | None:
        def facts(spec: JobSpec) -> dict[str, int]:
            return spec.shape()._asdict()

        assert spec.within
        alloc = facts(given) if given else await find_alloc(self._pool, team, spec.within)
        return unhoused(spec.name, spec.within, facts(spec), alloc)


def unhoused(
    name: str, within: str, guest: Mapping[str, int], alloc: Mapping[str, int] | None
) -> str | None:
    """Why an alloc could never hold a job, given the size of each and whether it is simulated."""
    if not alloc:
        return f'Job "{name}" runs within "{within}", which is no active alloc. Submit that one.'
    if guest["simulated"] != alloc["simulated"]:
        return f'Job "{name}" and its alloc "{within}" must both have "simulate", or neither.'
    if any(guest[key] > alloc[key] for key in ("cpu_millis", "memory_bytes")):
        need, has = (
            format_size(each["cpu_millis"], each["memory_bytes"]) for each in (guest, alloc)
        )
        return f'Job "{name}" needs {need} per task; alloc "{within}" has {has}. Ask for less.'
    return None


def _as_job(spec: JobSpec, team: str, cell: Snapshot) -> Job:
    rules = {"priority": spec.priority, "gang": spec.gang, "max_per": tuple(spec.max_per.items())}
    shape = spec.shape(cell.quotas.pooled)._replace(capabilities=list_capabilities(spec))
    return Job(0, spec.name, shape, (), spec.count, team=team, **rules)  # type: ignore[arg-type]
