from pathlib import Path

import pytest

from trl_ext import atomic_files
from trl_ext.atomic_files import replacing


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "run.json"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_a_rename_that_windows_refuses_is_tried_again(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def refuse_at_first(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_at_first)
    monkeypatch.setattr(atomic_files, "RETRY_PAUSES", (0, 0))
    path = tmp_path / "run.json"
    with replacing(path) as partial:
        partial.write_bytes(b"new")
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"new"
