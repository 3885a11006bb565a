import os
import subprocess
import sys

import pytest

from tests.text import make_rows
from tests.training import build
from trl_ext import InputError
from trl_ext.cache import Store, cache_folder, cache_home
from trl_ext.cache_limit import shrink
from trl_ext.media.intake import from_samples

LONG_AGO = 10**9


def aged(path, seconds=0):
    os.utime(path, (LONG_AGO + seconds,) * 2)
    return path


def old_entry(number, name=None):
    path = cache_home() / (name or f"tokens/{number:032x}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    return aged(path, number)


def entries():
    return [path for path in cache_home().glob("*/*") if path.parent.name != "in-use" and path.stat().st_size]


def another_process_ends(gigabytes):
    code = "from trl_ext.cache import cache_folder; cache_folder('tokens')"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRL_EXT_CACHE_GB": gigabytes}, check=True)


def test_an_ending_process_deletes_the_oldest_entries_and_no_other_file():
    files = [old_entry(number) for number in (3, 1, 2, 4)]
    names = "tokens/notes.txt", f"media/{0:032x}.jpg", f"labels/{0:032x}.json", f"blobs/{0:032x}"
    own = [old_entry(0, name) for name in names]
    another_process_ends("2.5e-6")
    assert [path.exists() for path in files] == [True, False, False, True] and all(path.exists() for path in own)


def test_what_a_running_process_has_used_stays(tmp_path):
    def use():
        build("SFT", tmp_path, make_rows("messages"))
        from_samples([0.0, 0.5], 8000)
        return Store("reference", "model").get([b"key"])

    Store("reference", "model").put([b"key"], [b"value"])
    use()
    used = set(map(aged, entries()))
    unused = old_entry(5)
    assert {path.parent.name for path in used} == {"tokens", "media", "reference"}
    assert use() == [b"value"]
    another_process_ends("0")
    assert set(entries()) == used and not unused.exists()
    for path in used:
        aged(path)
    shrink(cache_home(), 0)
    assert not entries()


def test_an_ended_process_protects_nothing():
    another_process_ends("inf")
    path = old_entry(0)
    path.touch()
    shrink(cache_home(), 0)
    assert not path.exists() and not any((cache_home() / "in-use").iterdir())


@pytest.mark.parametrize("limit", ["20GB", "-1", "nan"])
def test_a_limit_must_be_a_number(limit, monkeypatch):
    monkeypatch.setenv("TRL_EXT_CACHE_GB", limit)
    with pytest.raises(InputError, match="TRL_EXT_CACHE_GB"):
        cache_folder("tokens")
