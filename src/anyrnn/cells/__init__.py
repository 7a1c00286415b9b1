"""Ready cells in ordinary PyTorch, compiled like anybody's."""

from anyrnn.cells._linear import GatedDeltaCell, LRUCell, Mamba2Cell, MambaCell, MLSTMCell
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
    "GatedDeltaCell",
    "IndRNNCell",
    "LRUCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "LiGRUCell",
    "MLSTMCell",
    "Mamba2Cell",
    "MambaCell",
    "MinGRUCell",
    "PeepholeLSTMCell",
    "SLSTMCell",
    "Zoneout",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # the name that pickles use
