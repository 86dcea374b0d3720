"""Draws the README's chart from the tables in docs/benchmarks.md: python -m benchmarks.chart"""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
H100_COLOUR, CPU_COLOUR = "#2a78b5", "#d9730d"
# For each section, its columns with their labels and colours. Hollow markers are bf16.
PANELS = {
    "SpMM": {
        "H100 fp32": ("H100 vs. cuSPARSE", H100_COLOUR),
        "H100 bf16": (None, H100_COLOUR),
        "CPU fp32": ("2 CPU cores vs. embedding_bag", CPU_COLOUR),
        "CPU bf16": (None, CPU_COLOUR),
    },
    "Sparse times sparse": {
        "H100: fp32": ("H100 vs. torch's CSR", H100_COLOUR),
        "bf16": (None, H100_COLOUR),
        "CPU: MKL": ("2 CPU cores vs. MKL", CPU_COLOUR),
    },
}


def read_table(section: str) -> pd.DataFrame:
    """The first number in each cell of the section's first table."""
    text = (DOCS / "benchmarks.md").read_text().split(f"\n## {section}\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    cells = pd.DataFrame(rows, columns=header).set_index("Graph").drop("**All**")
    return cells.map(lambda cell: float(cell.split()[0].replace(",", "")) if cell else None)


def main() -> None:
    nnz, figure = read_table("SpMM").Entries, Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (section, columns) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        table = read_table(section)
        for column, (label, colour) in columns.items():
            fill = "none" if label is None else colour
            axes.scatter(nnz[table.index], table[column], 22, label=label, edgecolors=colour, facecolors=fill)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=section, xscale="log", yscale="log", ylim=(0.5, 32))
        axes.set(xlabel="Stored entries of the sparse matrix", ylabel="Speedup (peer's time / gnnsparse's time)")
        axes.set_yticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.scatter([], [], 22, label="Hollow: bf16; filled: fp32", edgecolors="grey", facecolors="none")
        axes.legend(loc="upper left", fontsize="small")
    figure.savefig(DOCS / "speed.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
