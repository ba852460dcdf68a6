"""Logs lines that the user should see, though nothing is wrong."""

from __future__ import annotations

import logging
import sys


def log_line(message: str, logger_name: str = "stepsignal.log") -> None:
    """Log a message at INFO, or print it if the program has not set up logging."""
    from tqdm import tqdm

    logger = logging.getLogger(logger_name)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    with tqdm.external_write_mode(file=sys.stderr):  # above a progress bar, not through it
        if logger.hasHandlers():
            logger.info("%s", message)
        elif logger.isEnabledFor(logging.INFO):
            print(message, file=sys.stderr)


def log_resume(message: str) -> None:
    log_line(message, "stepsignal.resume")
