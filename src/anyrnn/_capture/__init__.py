"""From a cell to its IR. Every private torch API that the package uses is in this folder."""
