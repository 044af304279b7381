"""One JSON object per line on standard error, for our logs and our libraries'."""

import logging

import structlog


def configure(level: str) -> None:
    common: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    formatter = structlog.stdlib.ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(), foreign_pre_chain=common
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    # The libraries' debug output is left out: it can hold credentials.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("extender").setLevel(level.upper())
    # We report its failures to load a kubeconfig ourselves, in one line.
    logging.getLogger("kubernetes_asyncio.config").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)
    structlog.configure(
        processors=[*common, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda: logging.getLogger("extender"),
        cache_logger_on_first_use=True,
    )
