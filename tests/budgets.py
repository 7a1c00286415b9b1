"""The least memory= that a call takes."""

import re

import pytest


def least_for(run):
    with pytest.raises(ValueError, match="memory must be at least") as refusal:
        run(memory=0)
    return int(re.search(r"least (\d+) bytes", str(refusal.value))[1])
