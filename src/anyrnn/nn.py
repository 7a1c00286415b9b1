"""torch.nn's recurrent layers on anyrnn's kernels, and a layer of any cells."""

from anyrnn._nn.layers import GRU, LSTM, RNN
from anyrnn._nn.recurrent import Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Recurrent"]
