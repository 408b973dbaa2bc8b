from cellsched.cellstate.machine_table import MachineTable, Usage
from cellsched.cellstate.records import Machine


def make_table():
    table = MachineTable([Machine(1, "m", 1000, 1000, {}, counters={"fpga": 4, "licence": 9})])
    table.set_usage(
        Usage([1], [2], [1000], [1000], [1000], [1000], [(1, {"fpga": 3, "licence": 9})])
    )
    return table


def test_columns_are_bounded_and_dropping_them_loses_no_usage_or_claim():
    table = make_table()
    assert table.free("fpga").tolist() == [3]
    table.adjust([0], {"cpu": 1, "memory": 1, "licence": 2}, -1)
    for index in range(2000):
        assert table.free(f"counter-{index}").tolist() == [0]
        assert table.label(f"key-{index}")[0].tolist() == [""]
    assert max(len(table._free), len(table._capacity), len(table._labels)) <= 256
    assert (table.free("fpga").tolist(), table.free("licence").tolist()) == ([3], [7])


def test_a_column_that_is_no_longer_used_is_dropped():
    table = make_table()
    table.free("abandoned")
    column = table.free("fpga")
    for _ in range(32):
        assert table.free("fpga") is column
        table.set_usage(Usage())
    assert "abandoned" not in table._free.keys() | table._capacity.keys()
