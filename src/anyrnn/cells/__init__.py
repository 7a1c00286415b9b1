"""Ready cells in ordinary PyTorch, compiled like anybody's."""

from anyrnn.cells._ready import (
    IndRNNCell,
    LayerNormGRUCell,
    LayerNormLSTMCell,
    LiGRUCell,
    MinGRUCell,
    PeepholeLSTMCell,
    SLSTMCell,
)
from anyrnn.cells._wrappers import DropConnect, Zoneout

__all__ = [
    "DropConnect",
    "IndRNNCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "LiGRUCell",
    "MinGRUCell",
    "PeepholeLSTMCell",
    "SLSTMCell",
    "Zoneout",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # the name that pickles use
