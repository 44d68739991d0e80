"""What an install gets."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_its_licence(tmp_path):
    source = tmp_path / "source"  # setuptools builds in the tree, and would reuse what an earlier build left
    shutil.copytree(ROOT / "snaplight", source / "snaplight", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in source.glob("snaplight/**/*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
    assert {name for name in names if ".dist-info/" not in name} == files
    assert "snaplight/py.typed" in files
    assert any(name.endswith("/LICENSE") for name in names)
