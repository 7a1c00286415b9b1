"""`fuse` on loops in each idiom, and on random ones. Set LOOPS in the environment for more of those."""

import os
import random
import re
import runpy

import loops
import pytest
import torch
from like_plain import arguments, assert_like_plain, backends, outcome
from oracle import assert_close
from random_loops import random_source

import anyrnn

# Its first call is compared with the loop, its second takes the first step too, and its third is remembered.
SIZES = (41, 3, 5), (52, 4, 5), (52, 4, 5)
# These have rows that are not independent, or an integer that follows from T.
RECOMPILING = {"a_summed_loss", "break_on_the_data", "rows_in_the_middle_and_a_mask", "read_back_from_a_list"}


@pytest.mark.parametrize("name", loops.FUSED)
def test_an_idiom_fuses(name, captures):
    function = loops.FUSED[name]
    fused = anyrnn.fuse(function)
    for number, sizes in enumerate(SIZES):
        assert_like_plain(function, fused, arguments(*sizes))
        assert not number or name in RECOMPILING or not captures
        assert "fused" in backends(fused)
        captures.clear()


def is_true(late):
    return late is True


def matches(late):
    match late, 0:
        case True, _:
            return True
    return False


def by_its_type(late):
    return type(late) is bool and late


@pytest.mark.filterwarnings("ignore:anyrnn.fuse has fused nothing")
@pytest.mark.parametrize("test", [is_true, matches, by_its_type])
def test_a_branch_on_identity_or_type_that_turns_late(test):
    def run(x, h, w):
        for t, listed in enumerate(flags):
            h = loops.step(x[t], h, w) if test(t >= 20) else h / 2 + x[t]
            h = -h if test(listed) or (type(t) is int and t == 59) else h
        return h

    def in_a_callee(x, h, w):
        for t in range(len(x)):
            h = loops.step(x[t], h * ends(t), w)
        return h

    def ends(t):
        return 0.0 if type(t) is int and t == 50 else 1.0

    flags = [t >= 40 for t in range(60)]
    assert_like_plain(run, fused := anyrnn.fuse(run), arguments(60, 3, 5))
    assert "fused" in backends(fused)
    assert_like_plain(in_a_callee, anyrnn.fuse(in_a_callee), arguments(60, 3, 5))


@pytest.mark.parametrize("name", ["by_range", "read_back_from_a_buffer", "in_place", "a_generator"])
def test_without_grad_and_against_float64(name):
    function, fused = loops.FUSED[name], anyrnn.fuse(loops.FUSED[name])
    for mode in (torch.no_grad, torch.inference_mode, torch.inference_mode):
        with mode():
            assert_like_plain(function, fused, arguments(30, 3, 5), grad=False)
        assert backends(fused) == {"fused"}
    exact = outcome(function, arguments(33, 5, 7, torch.float64), True)
    for ours, theirs in zip(outcome(fused, arguments(33, 5, 7), True)[2], exact[2]):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", loops.AS_WRITTEN)
def test_what_cannot_be_fused_runs_as_written(name):
    function, reason = loops.AS_WRITTEN[name]
    fused = anyrnn.fuse(function)
    with pytest.warns(UserWarning, match=f"(?s)fused nothing.*({reason})"):
        assert_like_plain(function, fused, arguments(41, 3, 5), tolerance=1e-6)
    (entry,) = anyrnn.report(fused)
    assert re.fullmatch(r".*loops\.py:\d+", entry.source) and (entry.backend, entry.calls) == ("reference", 1)
    assert_like_plain(function, fused, arguments(41, 3, 5), tolerance=1e-6)


@pytest.mark.filterwarnings("ignore:anyrnn.fuse has fused nothing")
@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPS", "20"))))
@pytest.mark.sampled
def test_a_random_loop(seed, tmp_path):
    choose = random.Random(seed)
    (path := tmp_path / "loop.py").write_text(source := random_source(choose))
    namespace = runpy.run_path(str(path), run_name="loop")
    fused = anyrnn.fuse(namespace["run"])
    for rows in (3, 3, choose.choice([1, 3, 6])):
        assert_like_plain(namespace["run"], fused, arguments(choose.randint(30, 70), rows, 6))
    assert backends(fused) == {"fused"}, source
