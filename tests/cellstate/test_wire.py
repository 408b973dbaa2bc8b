"""The rule for additive change, for each decoder."""

import json

import msgspec
import pytest

from cellsched.agents import host
from cellsched.cellstate import views, wire
from cellsched.cellstate.attempts import PROTOCOL_VERSION, Attempt
from cellsched.cellstate.codec import decode_record, encode_record
from cellsched.cellstate.errors import CellError

ATTEMPT = {"id": 1, "job_id": 2, "index": 3, "cpu_millis": 4, "memory_bytes": 5}


def test_unknown_fields_are_ignored_and_missing_ones_take_their_defaults():
    report = {"type": "report", "attempts": [ATTEMPT | {"later": 1}], "sent_at": 6, "later": 1}
    assert wire.TO_SERVER.decode(json.dumps(report)) == wire.Report([Attempt(1, 2, 3, 4, 5)], 6)
    assert decode_record(Attempt, ATTEMPT | {"later": 1}) == Attempt(1, 2, 3, 4, 5)


def test_supervisor_records_omit_defaults():
    assert encode_record(Attempt(1, 2, 3, 4, 5, exit_code=0)) == ATTEMPT | {"exit_code": 0}


def test_unknown_message_type_is_ignored_and_a_malformed_known_one_is_not():
    assert wire.TO_AGENT.decode('{"type": "later", "x": 1}') is None
    with pytest.raises(msgspec.ValidationError, match="sent_at"):
        wire.TO_AGENT.decode('{"type": "renewal"}')


def test_api_record_accepts_a_later_field_and_a_later_enumeration_value():
    payload = '{"name": "a", "run": 1, "action": "later", "later": 1}'
    assert msgspec.json.decode(payload, type=views.Submitted) == views.Submitted("a", 1, "later")


def test_agent_declares_only_what_its_supervisor_implements_too(monkeypatch):
    monkeypatch.setattr(host, "CAPABILITIES", frozenset("ab"))
    greeting = {"protocol": PROTOCOL_VERSION}
    assert host._negotiate_capabilities(greeting) == set()
    assert host._negotiate_capabilities(greeting | {"capabilities": ["b", "c"]}) == {"b"}
    with pytest.raises(CellError, match="Drain the machine"):
        host._negotiate_capabilities({"protocol": 0})
