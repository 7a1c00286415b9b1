import codecs
import re
import subprocess
import sys

import pytest
import torch
from oracle import assert_close, python

import anyrnn
from anyrnn._demo import text, train
from anyrnn._demo.model import BEGIN, LanguageModel, LoopModel

TEXT = "Ein schöner Tag, naïve café.\n\nA second paragraph.\n"


def command(*args):
    return subprocess.run([sys.executable, "-m", "anyrnn", *args], capture_output=True, text=True, check=False)


def test_the_demo_trains_samples_and_compares():
    done = command("demo", "--seconds", "3")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", done.stdout)]
    assert losses[-1] < losses[0]
    assert "100%" in done.stderr
    assert re.search(r"sample.*\n  \| .*plain PyTorch loop +[\d.]+ ms +[\d.]+x", done.stdout, re.DOTALL)


def test_help_and_version_do_not_load_torch():
    program = """
        import contextlib, runpy, sys
        for sys.argv[1:] in (["--help"], ["demo", "--help"], ["--version"]):
            with contextlib.suppress(SystemExit):
                runpy.run_module("anyrnn", run_name="__main__")
        print("torch" in sys.modules)
    """
    assert python(program).endswith(f"anyrnn {anyrnn.__version__}\nFalse\n")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"", "is empty"), (codecs.BOM_UTF8 + b"\r\n", "is empty")]
)
def test_an_unusable_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    done = command("demo", str(path))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr
    assert str(path) in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert text.read_documents([str(tmp_path / "a")]) == [TEXT.encode()]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "a").write_bytes(TEXT.encode(encoding))
    with pytest.raises(text.UnusableText, match="is not UTF-8"):
        text.read_documents([str(tmp_path / "a")])


@pytest.mark.parametrize("content", [b"a", "こんにちは、世界。".encode() * 9])
def test_tiny_and_foreign_files(tmp_path, capsys, content, monkeypatch):
    monkeypatch.setattr(train, "SAMPLE_BYTES", 5)
    (tmp_path / "a").write_bytes(content)
    train.run_demo(text.read_documents([str(tmp_path / "a")]), 0.1)
    assert "nan" not in re.findall(r"loss (\S+)", capsys.readouterr().out)


def test_chunks_hold_each_byte_once_behind_its_predecessor():
    documents = [bytes(range(size)) for size in range(1, 200)]
    chunks = train._lanes(documents, shuffle=True)
    previous, target = (torch.cat([chunk.x[part][chunk.mask] for chunk in chunks]).long() for part in (0, 1))
    assert sorted(target.tolist()) == sorted(b"".join(documents))
    assert torch.equal(previous, torch.where(target == 0, BEGIN, target - 1))


def test_the_loops_that_are_timed_are_the_same_model():
    chunk = train._lanes([TEXT.encode()] * 99, shuffle=True)[0]
    model, loop, fused = LanguageModel(), LoopModel(), anyrnn.fuse(LoopModel())
    expected = train._loss(model, chunk)
    for copy in (loop, fused):
        copy.load_state_dict(model.state_dict())
        assert_close(train._loss(copy, chunk), expected)
    assert [entry.backend for entry in anyrnn.report(fused)] == ["fused"]
