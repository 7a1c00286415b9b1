"""From a cell to its IR. This folder is the only importer of torch's private modules."""
