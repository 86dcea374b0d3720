"""The step time of pyg_gcn.py, with and without gnnsparse.pyg.enable(), each in a separate process."""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.report import Measurement, compare_with_best_peer
from gnnsparse import SparseTensor

SCRIPT = Path(__file__).with_name("pyg_gcn.py")
# On the latest Python and torch, PyG needs two patches to run at all. They do not change its kernels.
IMPORT_PYG = "from benchmarks.peers import import_pyg; import_pyg()"
PREAMBLES = {
    "gnnsparse": "import gnnsparse; gnnsparse.pyg.enable()",
    "PyG alone": f"import sys; sys.modules.update(torch_sparse=None, torch_scatter=None); {IMPORT_PYG}",
    "PyG with torch_sparse": f"import torch_sparse; {IMPORT_PYG}",
}


def _run_script(preamble: str, *arguments: str) -> dict[str, Any]:
    code = f"{preamble}\nimport runpy; runpy.run_path({str(SCRIPT)!r})"
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)
    if result.returncode:
        raise SystemExit(f"{SCRIPT.name} failed after `{preamble}`:\n{result.stderr}")
    return json.loads(result.stdout)


def measure_graph(name: str, adj: SparseTensor) -> Iterator[Measurement]:
    """Self-loops are removed, since PyG counts them twice on a torch CSR tensor."""
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/edges.pt"
        torch.save((torch.stack(adj.remove_diag().coo()[1::-1]).cpu(), adj.size(0)), path)
        for input_format in ("edge_index", "adj_t"):
            implementations = list(PREAMBLES)[: 3 if input_format == "adj_t" and find_spec("torch_sparse") else 2]
            runs = {
                implementation: _run_script(PREAMBLES[implementation], path, adj.device().type, input_format)
                for implementation in implementations
            }
            print(
                f"{name}, {input_format}: "
                + ", ".join(f"{key} {run['seconds'] * 1e3:.1f} ms" for key, run in runs.items())
            )
            for implementation, run in runs.items():
                pairs = zip(run["losses"], runs["gnnsparse"]["losses"], strict=True)
                if not all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs):
                    raise SystemExit(f"PyG's GCN, {name}, {input_format}: gnnsparse and {implementation} disagree")
            yield from compare_with_best_peer(
                "PyG's GCN",
                name,
                input_format,
                {implementation: run["seconds"] for implementation, run in runs.items()},
            )
