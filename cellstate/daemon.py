"""What every long-lived process does first."""

import gc
import logging
import os
import sys

import structlog

from cellsched.cellstate.sockets import raise_file_limit


def start_daemon() -> None:
    """Log to stderr, readably on a terminal and as JSON otherwise, and allow many connections."""
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    # The richer tracebacks print local variables, and those hold tokens.
    console = structlog.dev.ConsoleRenderer(
        colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
    )
    rendering: list[structlog.typing.Processor] = (
        [console]
        if sys.stderr.isatty()
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=stamps + rendering,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=stamps,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING)

    # By default the collector would walk every job and module again and again during a burst.
    gc.freeze()
    gc.set_threshold(20_000)

    raise_file_limit()
