"""Warnings that can never end a training."""

import logging
import warnings

logger = logging.getLogger("specstop")


def warn(message: str) -> None:
    try:
        warnings.warn(f"specstop: {message}", stacklevel=3)
    except UserWarning:  # the program turns warnings into errors
        logger.warning(message)
