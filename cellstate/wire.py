"""The messages between an agent and a server: JSON, one per WebSocket frame.

The protocol is level-triggered. The server says what should be on the machine and the agent says
what is, so after a reconnection both simply say it all again. There are no acknowledgements: an
agent keeps an ended attempt until the server removes it from the assignments.

One rule covers changes to these messages, the supervisor's, and the API's records: a new field has
a default that means the previous behaviour, and a reader ignores unknown fields and message types.
A field that a peer must not ignore belongs to a capability. Any other change increments
PROTOCOL_VERSION, and peers of another version are refused.
"""

from typing import get_args

from msgspec import Struct, ValidationError, field, json

from cellsched.cellstate.attempts import PROTOCOL_VERSION, Attempt, Launch, Stream

AGENT_PATH = "/v1/agent"
MESSAGE_BYTES_MAX = 256 << 20
REPORT_ATTEMPTS_MAX = 1000
"""With their log tails, under 48Mi. A server splits a longer report, as an older agent may send."""


class Assignment(Struct, frozen=True):
    attempt: Attempt
    launch: Launch | None
    """Left out once the attempt is known to have started, so that it can never start twice."""
    stop: bool = False
    evicted: bool = False
    """Another task or a drain waits for it to exit, so its grace is limited."""


class Use(Struct, frozen=True):
    """What a task, or a whole host, is using now."""

    cpu_millis: int
    memory_bytes: int


class Hello(Struct, frozen=True, tag="hello"):
    name: str
    agent_id: str
    """Lasts as long as the agent's state, and tells a restart from a second host of that name."""
    cpu_millis: int
    memory_bytes: int
    labels: dict[str, str]
    fake: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    address: str = "127.0.0.1"
    """Where other machines' tasks reach this one's."""
    capabilities: frozenset[str] = frozenset()
    protocol: int = PROTOCOL_VERSION


class Report(Struct, frozen=True, tag="report"):
    attempts: list[Attempt]
    sent_at: float
    """Lets the server correct for the machine's clock."""


class Heartbeat(Struct, frozen=True, tag="heartbeat"):
    host: Use | None = None
    attempts: dict[int, Use] = field(default_factory=dict)
    peaks: dict[int, Use] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    """Of the attempts whose last health check failed."""
    sent_at: float = 0.0
    """Means something only to the agent, which gets it back in a `Renewal`."""


class Estimates(Struct, frozen=True, tag="estimates"):
    """What some attempts are now thought to need. The cell lends out the rest of their requests."""

    needs: dict[int, Use]


class Images(Struct, frozen=True, tag="images"):
    """The keys of all the images that the machine has unpacked."""

    keys: list[str]


class Health(Struct, frozen=True, tag="health"):
    problem: str | None = None
    """Why the machine cannot start tasks. A new connection begins with none."""


class LogChunk(Struct, frozen=True, tag="log"):
    request: int
    offset: int
    """Where the data starts: past the offset asked for, if the cap has dropped what lay between."""
    base64: str


class Welcome(Struct, frozen=True, tag="welcome"):
    heartbeat_seconds: float
    lease_seconds: float
    """Counts from the sending of the hello."""


class Renewal(Struct, frozen=True, tag="renewal"):
    """The cell has a heartbeat, and will not give the machine up within a lease of its sending."""

    sent_at: float


class Refusal(Struct, frozen=True, tag="refusal"):
    message: str
    final: bool


class Assignments(Struct, frozen=True, tag="assignments"):
    changed: list[Assignment]
    removed: list[int] = field(default_factory=list)
    complete: bool = False
    """Whether `changed` is everything, as it is first on each connection."""


class ReadLog(Struct, frozen=True, tag="read_log"):
    request: int
    attempt_id: int
    stream: Stream
    offset: int


ToServer = Hello | Report | Heartbeat | Estimates | Images | Health | LogChunk
ToAgent = Welcome | Renewal | Refusal | Assignments | ReadLog


class Envelope(Struct):
    """The fields that every protocol version can decode. Only a hello has `protocol`."""

    type: str
    protocol: int | None = None


class MessageDecoder[Message]:
    def __init__(self, union: object) -> None:
        self._decoder = json.Decoder(union)
        self._tags = {message_type.__struct_config__.tag for message_type in get_args(union)}

    def decode(self, frame: str | bytes) -> Message | None:
        """Returns None for an unknown message type. Raises `DecodeError` for a malformed frame."""
        try:
            message: Message = self._decoder.decode(frame)
        except ValidationError:
            if json.decode(frame, type=Envelope).type in self._tags:
                raise
            return None
        return message


TO_SERVER = MessageDecoder[ToServer](ToServer)
TO_AGENT = MessageDecoder[ToAgent](ToAgent)
