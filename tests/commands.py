"""Run `trl-ext` in this process."""

import json

import pytest

from trl_ext.cli.main import main


def run(capsys, *argv):
    """Its result, as JSON."""
    capsys.readouterr()
    main([*map(str, argv), "--json"])
    return json.loads(capsys.readouterr().out)


def fails(capsys, *argv, status=2):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in argv])
    assert stop.value.code == status
    return "".join(capsys.readouterr())


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
