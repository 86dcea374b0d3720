"""Fixtures for tests that run train.py. tests/conftest.py registers this module as a plugin."""

from pathlib import Path

import pytest


@pytest.fixture
def in_empty_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def command(in_empty_directory, capsys):
    """Run train.py in this process and return its stdout, or with `fails=True` the last line of its stderr."""
    from gnnsparse import train  # imports Lightning, which most tests do not need

    def run_command(*arguments, fails=False):
        capsys.readouterr()
        if not fails:
            train.main(list(map(str, arguments)))
            return capsys.readouterr().out
        with pytest.raises(SystemExit) as exit_info:
            train.main(list(map(str, arguments)))
        assert exit_info.value.code != 0
        return capsys.readouterr().err.splitlines()[-1]

    return run_command


@pytest.fixture
def stored():
    """The directory with the tables of a synthetic graph of 60 nodes."""
    return Path(__file__).parents[1] / "stored" / "tables"
