"""Templates, and the words and links that they are written with."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlencode

from fastapi import Request
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse

from cellsched.cellstate import units
from cellsched.cellstate.access import Role
from cellsched.cellstate.views import WEB_PATH
from cellsched.cellstate.words import count_of

NOTHING = "\N{EN DASH}"


def number(amount: float | None) -> str:
    if amount is None:
        return NOTHING
    return f"{amount:,.0f}" if abs(amount) >= 100 else f"{round(amount, 3):.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    return units.format_seconds(seconds) if seconds else "0"


def quantity(amount: int, resource: str) -> str:
    if resource in ("cpu", "gpu"):
        return number(amount / 1000)
    return units.format_quantity(resource, amount) if amount else "0"


def _when(moment: datetime | None) -> str:
    if moment is None:
        return NOTHING
    seconds = (datetime.now(UTC) - moment).total_seconds()
    sizes = {"d": 86400, "h": 3600, "m": 60}
    unit = next((unit for unit, size in sizes.items() if abs(seconds) >= size), "s")
    span = f"{abs(seconds) // sizes.get(unit, 1):.0f}{unit}"
    words = f"{span} ago" if seconds > -1 else f"in {span}"
    return Markup('<time title="{:%Y-%m-%d %H:%M:%S} UTC">{}</time>').format(moment, words)


def _prose(message: object) -> Markup:
    """Messages set commands in backticks."""
    parts = str(message).split("`")
    if len(parts) % 2 == 0:
        return escape(message)
    forms = Markup("{}"), Markup("<code>{}</code>")
    return Markup().join(forms[place % 2].format(part) for place, part in enumerate(parts))


def link(*path: object, **query: object) -> str:
    given = urlencode({key: value for key, value in query.items() if value})
    address = "/".join([WEB_PATH, *(quote(str(part), safe="") for part in path or [""])])
    return f"{address}?{given}" if given else address


_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"nothing": NOTHING}
_templates.filters |= {
    "amounts": units.format_amounts,
    "counted": count_of,
    "duration": duration,
    "number": number,
    "percent": percent,
    "prose": _prose,
    "quantity": quantity,
    "when": _when,
}


def render(request: Request, template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    identity, other_team = request.scope.get("identity"), request.scope.get("other_team", "")
    page = _templates.get_template(f"{template}.html").render(
        values,
        identity=identity,
        other_team=other_team,
        may_change=identity and identity.may_act_as(Role.MEMBER),
        is_admin=identity and identity.may_act_as(Role.ADMIN),
        link=partial(link, team=other_team),
    )
    return HTMLResponse(page, status)
