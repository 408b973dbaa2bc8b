from types import SimpleNamespace

from cellsched.server import upkeep
from cellsched.server.services import Services, Settings
from cellsched.transactions import machines


async def test_after_an_outage_a_machine_gets_a_whole_lease_before_it_is_lost(cell):
    clock = SimpleNamespace(now=0)
    leases = upkeep.Leases(
        Services(cell.db, Settings(cell.url, lease_seconds=30)), lambda: clock.now
    )
    await cell.machine()
    await cell.db.execute("UPDATE heartbeat SET seen_at = now() - interval '1h'")

    states = {}
    for clock.now in (5, 10, 600, *range(605, 640, 5)):  # no turn could be taken from 10 to 600
        await leases.turn()
        states[clock.now] = await cell.db.fetchval("SELECT state FROM machine")
    assert [now for now, state in states.items() if state == "lost"] == [635]


async def test_a_crash_that_empties_the_heartbeats_starts_each_lease_afresh(cell):
    await cell.machine()
    await cell.db.execute(
        "UPDATE machine SET state_since = now() - interval '1h'; TRUNCATE heartbeat"
    )
    assert await machines.expire_leases(cell.db, 30) == []
    await cell.db.execute("UPDATE heartbeat SET seen_at = seen_at - interval '31s'")
    assert await machines.expire_leases(cell.db, 30) == ["m"]
