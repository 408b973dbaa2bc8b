import pytest

from cellsched.cellstate.errors import InputError
from cellsched.cellstate.units import format_bytes, parse_bytes, parse_cpu_millis, parse_seconds


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_bytes, "500m", 500_000_000),
        (parse_bytes, "500M", 500_000_000),
        (parse_bytes, "512 mb", 512_000_000),
        (parse_bytes, "500Mi", 524_288_000),
        (parse_bytes, "512MiB", 536_870_912),
        (parse_bytes, "1.1Gi", 1_181_116_007),
        (parse_bytes, ".5k", 500),
        (parse_cpu_millis, 0.5, 500),
        (parse_cpu_millis, "1.1", 1100),
        (parse_cpu_millis, "500m", 500),
        (parse_cpu_millis, "5E-01", 500),
        (parse_cpu_millis, "0.0001", 1),
        (parse_seconds, "1h30m", 5400),
        (parse_seconds, "1h 30min", 5400),
        (parse_seconds, "5ms", 0.005),
    ],
)
def test_amounts_mean_what_was_typed(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_bytes, 512, "512Mi"),
        (parse_bytes, "1,5Gi", "like 512Mi"),
        (parse_bytes, "-1Gi", "like 512Mi"),
        (parse_bytes, "2 gigs", "like 512Mi"),
        (parse_cpu_millis, "100M", "write 100m"),
        (parse_cpu_millis, True, "cores"),
        (parse_cpu_millis, "1e999", "cores"),
        (parse_seconds, 30, "30s"),
        (parse_seconds, "1:30:00", "like 500ms"),
        (parse_seconds, "1h30", "like 500ms"),
        (parse_seconds, "-5s", "like 500ms"),
    ],
)
def test_an_unclear_amount_is_refused_with_advice(parse, text, advice):
    with pytest.raises(InputError, match=advice):
        parse(text)


def test_sizes_print_in_a_form_that_reads_back():
    assert [format_bytes(n) for n in (10, 1536, 1 << 30)] == ["10B", "1.5Ki", "1Gi"]
