"""The rules of sharing a cell, as the commit applies them to any caller."""

import asyncio
import time

import pytest

from cellsched.cellstate.records import Commit
from cellsched.cellstate.store.assignments import assignment, placements_on
from cellsched.cellstate.wire import Hello
from cellsched.transactions import jobs, quotas, upkeep
from cellsched.transactions.commit import commit

AGENT = Hello("m", "agent", 1, 1, {})


async def launches(cell, *machine_ids):
    rows, specs = await placements_on(cell.db, machine_ids)
    return [each.launch for row in rows if (each := assignment(row, specs, AGENT)).launch]


@pytest.fixture
async def full(cell):
    """A machine of 4 cores, filled by four batch tasks."""
    machine, low = await cell.machine(), await cell.job("low", count=4)
    await cell.place(low, *((index, machine) for index in range(4)))
    return machine, low, [(low, index) for index in range(4)]


async def test_only_as_many_victims_go_as_are_needed_and_they_spend_no_retry(cell, full):
    machine, low, victims = full
    await cell.place(await cell.job("high", cpu=2, priority=101), (0, machine), victims=victims)
    assert await cell.stopping() == {("low", 0): "preempted", ("low", 1): "preempted"}

    await cell.end(low, 0, exit_code=143, reason="stopped")
    assert await cell.waiting_tasks(low) == [0]
    assert await cell.claim(low, (0, machine)) == ["invalid"], "the room is the preemptor's"
    ended = await cell.db.fetchrow("SELECT state, reason FROM history")
    assert (*ended, (await cell.status("low")).tasks.failed) == ("stopped", "preempted", 0)


@pytest.mark.parametrize(
    ("victim", "claimant", "may"),
    [(100, 100, False), (150, 100, False), (0, 1, True), (199, 200, True), (200, 299, False),
     (299, 300, True), (300, 399, False)],
)  # fmt: skip
async def test_who_may_evict_whom(cell, victim, claimant, may):
    machine, low = await cell.machine(), await cell.job("low", cpu=4, priority=victim)
    await cell.place(low, (0, machine))
    high = await cell.job("high", priority=claimant)
    assert await cell.claim(high, (0, machine), victims=[(low, 0)]) == [
        "placed" if may else "invalid"
    ]
    assert bool(await cell.stopping()) is may


async def test_a_commit_that_fails_evicts_nobody(cell, full):
    machine, _, victims = full
    high = await cell.job("high", cpu=3, count=2, priority=200)
    plan = await cell.plan(high, (0, machine), (1, machine), victims=victims)
    assert await cell.commit(plan, mode=Commit.ATOMIC) == ["aborted", "invalid"]
    assert await cell.claim(
        await cell.job("huge", cpu=5, priority=200), (0, machine), victims=victims
    ) == ["invalid"]
    assert not await cell.stopping()


async def test_two_preemptors_cannot_spend_one_victim(cell, full):
    machine, _, victims = full
    plans = [
        await cell.plan(await cell.job(name, priority=150), (0, machine), victims=victims[:1])
        for name in "ab"
    ]
    assert [await cell.commit(plan) for plan in plans] == [["placed"], ["conflict"]]


async def test_reclaimed_room_goes_to_batch_and_never_to_production(cell):
    machine, service = await cell.machine(), await cell.job("web", cpu=4, kind="service")
    await cell.place(service, (0, machine))
    batch, other = await cell.job(count=4), await cell.job("other", kind="service")
    await cell.estimate(service, 0, cpu=1, memory=1)
    assert await cell.claim(other, (0, machine)) == ["invalid"]
    assert await cell.claim(batch, *((n, machine) for n in range(4))) == ["placed"] * 3 + [
        "invalid"
    ]

    await cell.estimate(service, 0, cpu=99, memory=99)
    assert await cell.db.fetchval("SELECT cpu_used_millis FROM machine") == 7000
    await cell.end(batch, 0)
    assert await cell.claim(batch, (3, machine)) == ["invalid"]


async def test_a_band_needs_a_grant_and_a_quota_binds_across_jobs(cell):
    machine = await cell.machine(cpu=16)
    first, second = [await cell.job(n, count=2, team="t", priority="production") for n in "ab"]
    assert await cell.claim(first, (0, machine)) == ["quota"]

    cell.administer(quotas.grant, "t", "production", {"cpu": 3000})
    await cell.place(first, (0, machine), (1, machine))
    assert await cell.claim(second, (0, machine), (1, machine)) == ["placed", "quota"]
    await cell.place(await cell.job("batch", cpu=8, team="t"), (0, machine))

    cell.administer(quotas.grant, "t", "production", {"cpu": 2000})
    await cell.end(first, 0)
    assert await cell.claim(second, (1, machine)) == ["quota"]
    await cell.end(first, 1)
    await cell.place(second, (1, machine))


async def test_racing_schedulers_cannot_pass_a_quota_or_a_pool(cell):
    cell.administer(quotas.grant, "a", "batch", {"cpu": 3000})
    cell.administer(quotas.set_pool, {"licence": 5})
    machines = [await cell.machine(f"m{n}") for n in range(8)]
    plans = [
        await cell.plan(await cell.job(f"j{n}", asks={"licence": 1}, team="ab"[n < 2]), (0, id))
        for n, id in enumerate(machines)
    ]
    connections = [await cell.connect() for _ in plans]
    await asyncio.gather(
        *(commit(db, "batch", [p]) for db, p in zip(connections, plans, strict=True))
    )
    placed = await cell.db.fetch("SELECT team, sum(starting) FROM job GROUP BY team")
    assert dict(placed) == {"a": 3, "b": 2}


async def test_gangs_that_race_in_opposite_orders_never_hold_a_part_each(cell):
    machines = [await cell.machine(f"m{n}", cpu=1) for n in range(8)]
    connections = [await cell.connect() for _ in range(2)]
    for round in range(10):
        ids = [await cell.job(f"{name}{round}", count=6, gang=True) for name in "ab"]
        plans = [
            await cell.plan(id, *enumerate(machines[::step][:6]))
            for id, step in zip(ids, (1, -1), strict=True)
        ]
        races = (commit(db, "batch", [plan]) for db, plan in zip(connections, plans, strict=True))
        placed = [verdicts.count("placed") for [verdicts] in await asyncio.gather(*races)]
        assert sorted(placed) == [0, 6]
        for id in (ids[placed.index(6)], ids[placed.index(0)]):
            if not (await cell.db.fetchval("SELECT starting FROM job WHERE id = $1", id)):
                await cell.place(id, *enumerate(machines[:6]))
            for index in range(6):
                await cell.end(id, index)


@pytest.mark.parametrize("mishap", ["preempted", "lost", "failed"])
async def test_a_gang_that_loses_a_member_restarts_whole(cell, mishap):
    machines = [await cell.machine(f"m{n}", cpu=1) for n in range(9)]
    gang = await cell.job(count=4, gang=True, retries=1)
    assert await cell.claim(gang, *enumerate(machines[:3])) == ["invalid"] * 3
    await cell.place(gang, *enumerate(machines[:4]))
    await cell.end(gang, 3)

    if mishap == "preempted":
        await cell.place(
            await cell.job("high", priority=200), (0, machines[0]), victims=[(gang, 0)]
        )
        await cell.end(gang, 0, reason="stopped")
    else:
        await (cell.lose(machines[0]) if mishap == "lost" else cell.end(gang, 0, exit_code=3))
    assert await cell.stopping() == {("job", 1): "gang", ("job", 2): "gang"}
    assert not await cell.waiting_tasks(gang)
    for index in (1, 2):
        await cell.end(gang, index, reason="stopped")
    await cell.skip_backoff()

    assert await cell.waiting_tasks(gang) == [0, 1, 2, 3]
    await cell.place(gang, *enumerate(machines[5:]))
    rows = await cell.db.fetch(
        "SELECT DISTINCT attempt, failures FROM placement WHERE job_id = $1", gang
    )
    assert [tuple(row) for row in rows] == [(2, mishap == "failed")]


async def test_a_gang_fails_with_the_code_of_the_member_that_did(cell):
    machine, gang = await cell.machine(), await cell.job(count=2, gang=True)
    await cell.place(gang, (0, machine), (1, machine))
    await cell.end(gang, 1, exit_code=3)
    await cell.end(gang, 0, exit_code=143, reason="stopped")
    status = await cell.status()
    assert (status.state, status.exit_code) == ("failed", 3)


async def test_members_learn_of_each_other_even_after_the_leader_has_ended(cell):
    a, b = await cell.machine("a"), await cell.machine("b")
    gang = await cell.job(count=2, gang=True, ports=["rendez-vous"])
    await cell.place(gang, (0, b), (1, a))
    [leader] = await launches(cell, b)
    await cell.end(gang, 0)
    [member] = await launches(cell, a)
    assert member.env["CELLSCHED_PEERS"] == "b.example,a.example"
    assert member.env["CELLSCHED_LEADER_HOST"] == "b.example"
    assert member.env["CELLSCHED_LEADER_PORT_RENDEZ_VOUS"] == leader.env["PORT_RENDEZ_VOUS"]
    assert member.env["PORT_RENDEZ_VOUS"] != leader.env["PORT_RENDEZ_VOUS"]


async def test_a_share_must_fit_one_device(cell):
    machine, shares = await cell.machine(gpus=2), await cell.job(count=3, asks={"gpu": 0.6})
    verdicts = await cell.claim(shares, *((n, machine) for n in range(3)), gpus=[1, 2, 1])
    assert verdicts == ["placed", "placed", "invalid"]
    small = await cell.job("small", asks={"gpu": 0.4}, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    for devices in (0, 3, 4):
        assert await cell.claim(small, (0, machine), gpus=[devices]) == ["invalid"]
    await cell.place(small, (0, machine), gpus=[2])
    await cell.place(await cell.job("none"), (0, machine))
    seen = [each.env["CUDA_VISIBLE_DEVICES"] for each in await launches(cell, machine)]
    assert sorted(seen) == ["", "0", "1", "1"]


async def test_a_fixed_port_has_one_holder_until_it_has_exited(cell):
    machine = await cell.machine()
    first, second = [await cell.job(name, ports={"http": 80}) for name in "ab"]
    await cell.place(first, (0, machine))
    await jobs.stop(cell.db, first)
    assert await cell.claim(second, (0, machine)) == ["invalid"]
    await cell.end(first, 0, reason="stopped")
    await cell.place(second, (0, machine))


async def test_max_per_counts_earlier_commits_and_each_key(cell):
    a, b, c = [await cell.machine(name, rack=rack) for name, rack in zip("abc", "xxy", strict=True)]
    job = await cell.job(count=9, max_per={"machine": 2, "rack": 3})
    await cell.place(job, (0, a), (1, a))
    assert await cell.claim(job, (2, a), (3, b), (4, b), (5, c)) == ["max_per", "placed"] * 2


async def test_reserved_room_is_open_only_to_what_ends_in_time_or_ranks_higher(cell):
    machine, wide = await cell.machine(cpu=8), await cell.job("wide", cpu=6)
    await cell.place(await cell.job("running", cpu=3), (0, machine))
    assert await cell.reserve(wide, machine, start=time.time() + 3600)
    for name, spec, verdict in (
        ("endless", {}, "reserved"),
        ("late", {"timeout": "2h"}, "reserved"),
        ("slow-to-stop", {"timeout": "1m", "grace": "2h"}, "reserved"),
        ("restarts", {"timeout": "1m", "kind": "service", "priority": 100}, "reserved"),
        ("short", {"timeout": "30m"}, "placed"),
        ("higher", {"priority": 101}, "placed"),
    ):
        assert await cell.claim(await cell.job(name, **spec), (0, machine)) == [verdict], name


async def test_nothing_is_reserved_for_a_job_that_could_not_use_it(cell):
    machine = await cell.machine(gpus=1)
    for n, spec in enumerate(
        ({"cpu": 5}, {"asks": {"gpu": 2}}, {"constraints": {"a": "b"}}, {"scheduler": "other"},
         {"count": 2, "gang": True}, {"team": "new", "priority": 200}),
    ):  # fmt: skip
        assert not await cell.reserve(await cell.job(f"j{n}", **spec), machine), spec
    assert not await cell.reserve(await cell.job("many", count=2), machine, machine)


async def test_a_reservation_ends_with_its_job_its_placement_or_its_scheduler(cell):
    machine = await cell.machine()
    stopped, placed, orphan = ids = [await cell.job(name) for name in "abc"]
    assert all([await cell.reserve(id, machine) for id in ids])
    await jobs.stop(cell.db, stopped)
    await cell.place(placed, (0, machine))
    assert set((await cell.load()).reservations) == {orphan}
    await upkeep.advance(cell.db)
    assert not (await cell.load()).reservations


async def test_guests_share_an_allocs_room_which_outlasts_them(cell):
    a, b = await cell.machine("a", gpus=1), await cell.machine("b", gpus=1)
    alloc = await cell.job("pod", cpu=3, memory=3, count=2, kind="alloc", asks={"gpu": 1})
    server = await cell.job("server", cpu=2, count=2, kind="service", within="pod", ports=["http"])
    shipper = await cell.job("shipper", count=4, within="pod")
    assert await cell.claim(shipper, (0, a)) == ["invalid"], "no scheduler places a guest"
    await cell.place(alloc, (0, b), (1, a), gpus=[1, 1])
    await upkeep.advance(cell.db)

    query = "SELECT job_id, index, machine_id FROM placement WHERE alloc_id IS NOT NULL"
    guests = {(id, index, host) for id in (server, shipper) for index, host in ((0, b), (1, a))}
    assert set(map(tuple, await cell.db.fetch(query))) == guests
    assert [each.env["CUDA_VISIBLE_DEVICES"] for each in await launches(cell, a)] == ["0", "0"]

    await cell.end(server, 0, exit_code=1)
    assert await cell.claim(await cell.job("outsider", cpu=2), (0, b)) == ["invalid"]
    await cell.skip_backoff()
    assert set(map(tuple, await cell.db.fetch(query))) == guests


@pytest.mark.parametrize("reason", ["alloc", "preempted"])
async def test_an_alloc_takes_its_guests_with_it(cell, reason):
    machine, alloc = await cell.machine(), await cell.job("pod", cpu=4, kind="alloc", priority=0)
    guest = await cell.job("guest", within="pod", priority=399)
    await cell.place(alloc, (0, machine))
    await upkeep.advance(cell.db)
    if reason == "alloc":
        await jobs.stop(cell.db, alloc)
    else:
        await cell.place(await cell.job("high"), (0, machine), victims=[(guest, 0), (alloc, 0)])
    await upkeep.advance(cell.db)
    assert (await cell.stopping())["guest", 0] == reason
    assert (await cell.status("pod")).tasks.running == 1

    await cell.end(guest, 0, reason="stopped")
    await upkeep.advance(cell.db)
    assert (await cell.status("pod")).tasks.running == 0
    assert (await cell.status("guest")).tasks.pending == 1


async def test_a_member_that_fails_because_another_was_evicted_spends_no_retry(cell):
    a, b = await cell.machine("a"), await cell.machine("b")
    await cell.place(gang := await cell.job(count=2, gang=True), (0, a), (1, b))
    await cell.end(gang, 0, 137, "preempted")
    await cell.end(gang, 1, 1)
    assert await cell.waiting_tasks(gang) == [0, 1]


async def test_reservations_count_against_quota_and_end_with_the_grant(cell):
    cell.administer(quotas.grant, "t", "production", {"cpu": 4000})
    machines = [await cell.machine(name) for name in "ab"]
    held = [await cell.job(name, cpu=4, team="t", priority=299) for name in "ab"]
    assert [await cell.reserve(*pair) for pair in zip(held, machines, strict=True)] == [True, False]
    cell.administer(quotas.revoke, "t", "production")
    await cell.place(await cell.job("web", kind="service"), (0, machines[0]))


async def test_an_instance_that_is_not_placed_holds_up_no_others_guests(cell):
    alloc = await cell.job("alloc", cpu=3, memory=3, kind="alloc", count=2)
    await cell.place(alloc, (1, await cell.machine()))
    guest = await cell.job(within="alloc", count=4000)
    await cell.db.execute("SELECT place_guests($1)", guest)
    assert sorted(r[0] for r in await cell.db.fetch("SELECT index FROM placement")) == [1, 1, 3, 5]
