"""scripts/environment, sourced in a temporary copy of the project."""

import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture
def source_environment(tmp_path, pytestconfig):
    shutil.copytree(pytestconfig.rootpath / "scripts", tmp_path / "scripts")
    shutil.copy(pytestconfig.rootpath / "pyproject.toml", tmp_path)
    (tmp_path / ".python-version").write_text(f"3.{sys.version_info.minor}\n")

    def run(**variables):
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHON", "VENV")}
        command = "source scripts/environment; python -c 'import sys; print(sys.prefix, sys.version_info.minor)'"
        return subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )

    return run


@pytest.fixture
def old_python(tmp_path):
    """An environment whose interpreter reports version 3.11."""
    path = tmp_path / ".venv/bin/python"
    path.parent.mkdir(parents=True)
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = (3, 11, 0); $2"\n')
    path.chmod(0o755)
    return path


def test_environment_of_an_old_python_is_replaced_once_and_preserved(source_environment, old_python, tmp_path):
    first, second = source_environment(), source_environment()

    assert first.stdout == second.stdout == f"{tmp_path / '.venv'} {sys.version_info.minor}\n", first.stderr
    (backup,) = tmp_path.glob(".venv.old-*")
    assert str(backup) in first.stderr
    assert "3, 11" in (backup / ".venv/bin/python").read_text()


def test_unsupported_interpreter_is_rejected(source_environment, old_python):
    process = source_environment(PYTHON=str(old_python))

    assert process.returncode != 0
    assert "needs Python 3.12 or newer" in process.stderr
    assert old_python.exists()
