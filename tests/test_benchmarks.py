import csv
import subprocess
import sys


def test_benchmarks_check_their_results_and_write_a_row_per_operation(tmp_path, pytestconfig):
    options = "--device cpu --graphs cora-like --widths 8 --dtypes fp32 --threads 1 --budget 0"
    operations = "--operations forward backward max sddmm first-call schedule addmv"
    command = [sys.executable, "-m", "benchmarks", *options.split(), *operations.split(), "--csv", tmp_path / "out.csv"]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {row["operation"] for row in rows} >= {"forward", "backward", "max", "sddmm", "first call", "addmv"}
