"""Getting our warnings into the log of an engine that we run in."""

import logging


def log_through(engine_logger: logging.Logger) -> None:
    """Show our warnings where the engine shows its own. vLLM lets only errors through the root logger."""
    ours = logging.getLogger("routelake")
    ours.parent = engine_logger
    ours.setLevel(ours.level)  # which clears the cached answers of `isEnabledFor`
    for name, each in logging.root.manager.loggerDict.copy().items():  # other threads may add loggers
        if name.partition(".")[0] == "routelake" and isinstance(each, logging.Logger):
            each.disabled = False
