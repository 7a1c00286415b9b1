"""Datasets that feed a stateful model."""

from anyrnn._lanes.lanes import Lanes

__all__ = ["Lanes"]
