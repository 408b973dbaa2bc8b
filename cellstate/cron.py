"""When a `cron` job runs.

The rules are Debian cron's. If the minute or the hour starts with `*`, the schedule follows the
wall clock through a daylight saving change. Otherwise a skipped time runs at the change, and a
repeated one runs only the first time.
"""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from cellsched.cellstate.errors import suggestion

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def next_time(cron: str, timezone: str, after: datetime) -> datetime:
    """The first firing that is strictly later. Raises ValueError for a schedule that has none."""
    expression = _NAMED.get(cron.strip().lower(), cron)
    try:
        if len(expression.split()) != 5:
            raise CronSimError("it needs five fields")
        # From within an hour that comes twice, the first match may be on its earlier pass.
        times = (
            at.astimezone(UTC) for at in CronSim(expression, after.astimezone(_zone(timezone)))
        )
        return next(at for at in times if at > after)
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f'"{cron}" is not a schedule ({str(error).lower() or "it never comes"}). Write the '
            'minute, hour, day, month and weekday in quotes, as in "30 2 * * *", or "@daily".'
        ) from None


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        zones = {zone.lower(): zone for zone in available_timezones()}
        advice = suggestion(name, zones)
        nearest = zones.get(advice.split('"')[1]) if advice.startswith("Did") else "Europe/Berlin"
        raise ValueError(f'"{name}" is not a time zone. Write it like {nearest}.') from None
