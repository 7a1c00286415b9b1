"""What anyrnn says as it runs: the logger "anyrnn", and warnings that point to the user's line."""

import logging
import os
import sys
import warnings

import torch

logger = logging.getLogger("anyrnn")
if os.environ.get("ANYRNN_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("anyrnn: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.DEBUG)

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep


def warn(message: str) -> None:
    level = 1
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith((PACKAGE, TORCH)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
