from cellsched.lab import compare

EXPERIMENT = {
    "cell": {"machines": 60, "cpu": 8, "memory": "32Gi"},
    "workloads": {"batch": {"interarrival": "200ms", "tasks": 3, "duration": "15s"}},
    "schedulers": {"batch": {"policy": "batch", "replicas": 4, "job_time": "0.4s"}},
    "duration": "1m",
    "seeds": 1,
}


def runs(key, values):
    return compare(EXPERIMENT | {"sweep": {key: values}}, workers=1).per_seed


def test_repair_turns_conflicts_into_repaired_claims_and_takes_time():
    plain, repaired = runs("repair", [False, True])
    assert (plain["claims_repaired"], plain["repair_seconds"]) == (0, 0)
    assert repaired["conflict_fraction"] < plain["conflict_fraction"] / 5
    assert repaired["claims_repaired"] > 0.05
    assert 0.005 < repaired["repair_seconds"] < 0.4


def test_home_machines_prevent_conflicts():
    plain, at_home = runs("home_bias", [0, 1])
    assert at_home["conflict_fraction"] < plain["conflict_fraction"] / 5
    assert at_home["claims_repaired"] == 0
