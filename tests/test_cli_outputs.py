"""`--output` replaces a file whole or not at all."""

from pathlib import Path

import numpy as np
import pytest

from snaplight.cli.outputs import save_arrays


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else():
    Path("y.npz").write_text("old")
    before = set(Path().iterdir())
    with pytest.raises(ValueError, match="pickle"):
        save_arrays("y.npz", {"fine": np.ones(3), "unsavable": np.array([{}])})
    assert (Path("y.npz").read_text(), set(Path().iterdir())) == ("old", before)


def test_saving_keeps_a_link_and_the_permissions():
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    save_arrays("link", {"y": np.ones(3)})
    assert Path("link").is_symlink()
    assert Path("private").stat().st_mode & 0o777 == 0o600
