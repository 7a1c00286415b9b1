"""What a wheel holds. `make test-install` installs one, and runs the demo from it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import anyrnn

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path.relative_to(tmp_path / "src").as_posix() for path in (tmp_path / "src").rglob("*") if path.is_file()}
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(tmp_path / f"anyrnn-{anyrnn.__version__}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
    assert "anyrnn/py.typed" in files
