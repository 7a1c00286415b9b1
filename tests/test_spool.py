"""Long spools, which a thread moves between the file cache and the disk."""

import errno
import os
import sys
import threading

import pytest
import torch
from oracle import python
from torch import nn

import anyrnn
from anyrnn._fold import pager
from anyrnn._fold.spool import Spool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told what to cache")


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(pager, "WINDOW_BYTES", 16 << 10)
    monkeypatch.setattr(pager, "SLICE_BYTES", 4 << 10)


def settle():
    for thread in threading.enumerate():
        if thread.name == "anyrnn-pager":
            thread.join()


def handles_in(folder):
    paths = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    return [path for path in paths if path.startswith(str(folder))]


def events():
    for _ in range(25):
        settle()  # or a slow disk would leave the thread nothing to fetch
        yield {"x": torch.randn(301, 4), "keys": torch.randint(900, (301,))}


def fold_gradients(folder, backwards=1):
    torch.manual_seed(0)
    cell = nn.GRUCell(4, 5)
    result = anyrnn.fold(cell, events(), spool=folder)
    upstream = torch.randn_like(result.output)
    return [
        torch.autograd.grad(result.output, cell.parameters(), upstream, retain_graph=left > 0)
        for left in reversed(range(backwards))
    ]


def test_paging_changes_no_gradient_and_leaves_nothing(tmp_path, request):
    (expected,) = fold_gradients(tmp_path)
    request.getfixturevalue("small_window")
    for found in fold_gradients(tmp_path, backwards=3):
        assert all(map(torch.equal, found, expected))
    settle()
    assert not os.listdir(tmp_path)
    assert not handles_in(tmp_path)


@pytest.mark.parametrize("for_good", [False, True])
def test_the_file_shrinks_only_behind_its_last_reader(for_good, tmp_path, small_window):
    spool, records = Spool(tmp_path), [torch.randn(size) for size in [1001, 0, 30_000, 7] * 5]
    for record in records:
        spool.append(record)
        settle()
    (path,) = tmp_path.iterdir()
    whole = path.stat().st_size
    for found, record in zip(spool.backwards(for_good), reversed(records), strict=True):
        assert torch.equal(found, record)
        settle()
    assert path.stat().st_size < whole / 10 if for_good else path.stat().st_size == whole


@pytest.mark.parametrize("noticed_by", ["writer", "reader"])
def test_a_write_that_fails_late_is_an_error(noticed_by, tmp_path, small_window, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pager, "_write_out", fail)
    spool = Spool(tmp_path)
    spool.append(torch.ones(10_000))
    settle()
    with pytest.raises(OSError, match=r"could not write what backward needs.*No space left"):
        spool.append(None) if noticed_by == "writer" else next(spool.backwards(True))


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (pager, "_write_out", OSError(errno.ENOSYS, "not implemented")),
        (os, "sendfile", OSError(errno.EINVAL, "invalid argument")),
        (threading.Thread, "start", RuntimeError("can't start new thread")),
    ],
)
def test_a_system_that_cannot_page_still_folds(owner, name, error, tmp_path, request, monkeypatch):
    calls = []

    def refuse(*_):
        calls.append(name)
        raise error

    (expected,) = fold_gradients(tmp_path)
    request.getfixturevalue("small_window")
    monkeypatch.setattr(owner, name, refuse)
    assert all(map(torch.equal, fold_gradients(tmp_path)[0], expected))
    settle()
    assert calls == [name]
    assert not handles_in(tmp_path)


def test_a_forked_reader_leaves_the_file_whole(tmp_path):
    printed = python(f"""
        import os
        from anyrnn._fold import pager, spool
        from test_spool import settle
        pager.WINDOW_BYTES = pager.SLICE_BYTES = 4096
        records = spool.Spool({str(tmp_path)!r})
        for number in range(20):
            records.append(bytes([number]) * 3000)
        settle()
        if not (child := os.fork()):
            for _ in records.backwards(True):
                settle()
            os._exit(0)
        print(os.waitpid(child, 0)[1], sum(record[0] for record in records.backwards(True)))
    """)
    assert printed.split() == ["0", "190"]
