"""Keys as people hold them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn

import anyrnn

CELL = nn.GRUCell(3, 5)
X = torch.linspace(-1, 1, 15).view(5, 3)
IDS, NAMES = [9, 2, 9, 120, 2], ["é", "b", "é", "", "b"]
PLACES = [(1, -2), (0, 7), (1, -2), (-2, 1), (0, 7)]

FORMS = [
    *[(np.array(IDS, dtype=f"{order}{kind}{size}"), IDS) for order in "<>" for kind in "iu" for size in (1, 4, 8)],
    *[(torch.tensor(IDS, dtype=dtype), IDS) for dtype in (torch.uint8, torch.int32, torch.int64, torch.uint64)],
    *[(make(IDS), IDS) for make in (list, tuple, pd.Series, pd.Index, pd.Categorical, pa.array)],
    (list(np.array(IDS, dtype=np.int16)), IDS),
    (list(torch.tensor(IDS)), IDS),
    (np.repeat(IDS, 2)[::2], IDS),
    (np.array(IDS, dtype=object), IDS),
    (pd.Series(IDS, index=[4, 3, 2, 1, 0], dtype="Int64"), IDS),
    (pd.Series(IDS, dtype="int32[pyarrow]"), IDS),
    (pa.chunked_array([IDS[:2], IDS[2:]]), IDS),
    *[(np.array(NAMES, dtype=dtype), NAMES) for dtype in (str, object, np.dtypes.StringDType())],
    *[(make(NAMES), NAMES) for make in (list, pd.Series, pd.Categorical, pa.array)],
    (np.array([name.encode() for name in NAMES]), NAMES),
    (list(np.array(NAMES)), NAMES),
    (pd.Series(NAMES, dtype="string[pyarrow]"), NAMES),
    (pa.array(NAMES).dictionary_encode(), NAMES),
    *[(make(PLACES), PLACES) for make in (list, np.array, torch.tensor, pd.DataFrame, pa.array, np.asfortranarray)],
    (pd.DataFrame({"a": IDS, "b": np.array(IDS, np.uint64)}), list(zip(IDS, IDS))),
    (list(torch.tensor(PLACES)), PLACES),
    (pd.MultiIndex.from_tuples(PLACES), PLACES),
]
EXTREMES = [[-(2**63), -1, -(2**63), 2**63 - 1, -1], [2**64 - 1, 2**53, 2**64 - 1, 2**53 + 1, 2**53]]
FORMS += [(make(ids), ids) for ids in EXTREMES for make in (list, pd.Series)]


@pytest.mark.parametrize(("keys", "plain"), FORMS)
def test_every_form_gives_the_same(keys, plain):
    rnn, twin = anyrnn.Stateful(CELL), anyrnn.Stateful(CELL)
    for given in (keys, plain):
        assert torch.equal(rnn.step(X, keys=given), twin.step(X, keys=[0, 1, 0, 2, 1]))
    stored = rnn.keys()
    assert torch.equal(rnn.state(stored), twin.state())
    stored = stored if isinstance(stored, list) else stored.tolist()
    assert [tuple(key) if isinstance(key, list) else key for key in stored] == list(dict.fromkeys(plain))


GAP = [1, None, 3, 4, 5]
REFUSED = [
    *[(make(GAP), ValueError, r"missing values.*keys\[1\]") for make in (list, pd.Series, pa.array, pd.Categorical)],
    (pd.Series(GAP, dtype="Int64"), ValueError, r"missing values.*keys\[1\]"),
    *[
        (make(["a", None, "c", "d", "e"]), ValueError, r"missing values.*keys\[1\]")
        for make in (list, pd.Series, pa.array)
    ],
    (pa.chunked_array([pa.array(GAP).dictionary_encode()]), ValueError, r"missing values.*keys\[1\]"),
    (pa.table({"a": IDS, "b": pa.array(GAP).dictionary_encode()}), ValueError, r"missing values.*keys\[1\]"),
    (pd.Series(pd.arrays.ArrowExtensionArray(pa.array(GAP).dictionary_encode())), ValueError, "missing values"),
    (pd.DataFrame({"name": NAMES}), TypeError, "rows of strings"),
    (np.ma.masked_equal(IDS, 120), ValueError, r"missing values.*keys\[3\]"),
    ([(1, 2)] * 4 + [(1, None)], ValueError, r"missing values.*keys\[4\]"),
    (torch.tensor([1, torch.nan, 3, 4, 5]), ValueError, "missing values"),
    *[(make([1.0, 2, 3, 4, 5]), TypeError, "holds floats") for make in (list, np.array, torch.tensor, pa.array)],
    *[(make([True] * 5), TypeError, "bool") for make in (list, np.array, torch.tensor)],
    ([1, True, 3, 4, 5], TypeError, "bool and int"),
    ([1, "1", 3, 4, 5], TypeError, "int and str"),
    ([(1, 2)] * 4 + [(1,)], ValueError, "coordinates of 1 and of 2"),
    ([-1, 2**63, 3, 4, 5], ValueError, "must fit in int64"),
    ([2**64] * 5, ValueError, "must fit in int64"),
    ("abcde", TypeError, "single value"),
    ({1, 2, 3, 4, 5}, TypeError, "set"),
    (np.zeros((5, 2, 2), dtype=int), ValueError, r"shape \[5, 2, 2\]"),
    (np.arange(5).astype("datetime64[s]"), TypeError, "datetime64"),
]


@pytest.mark.parametrize(("keys", "error", "message"), REFUSED)
def test_refusals(keys, error, message):
    with pytest.raises(error, match=message):
        anyrnn.Stateful(CELL).step(X, keys=keys)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (IDS, NAMES, "must be integers, the kind that was used first, but are strings"),
        (NAMES, None, "must be given, because the stored keys are strings"),
        (PLACES, [(1, 2, 3)] * 5, "coordinates of 2 integers.*coordinates of 3 integers"),
        (IDS, [[1]] * 5, "must be integers.*coordinates of 1"),
        (*EXTREMES, "2\\^63 or larger keys are given and negative ones are stored"),
        (*EXTREMES[::-1], "negative keys are given"),
    ],
)
def test_a_change_of_kind(first, second, message):
    rnn = anyrnn.Stateful(CELL)
    rnn.step(X, keys=first)
    with pytest.raises((TypeError, ValueError), match=message):
        rnn.step(X, keys=second)
