"""Write every epoch's losses and scores as metrics.csv and as curves.png."""

from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any

from gnnsparse.models.training.results import Metric
from gnnsparse.models.training.run_state import RunState, Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_metrics(file: IO[bytes], runs: Sequence[RunState]) -> None:
    rows: list[Sequence[object]] = [("seed", "epoch", *Scores._fields)]
    rows += [(run.seed, epoch, *row) for run in runs for epoch, row in enumerate(run.history.tolist(), start=1)]
    file.write("".join(",".join(map(str, row)) + "\n" for row in rows).encode())


def plot_curves(runs: Sequence[RunState], metric: Metric, title: str) -> "Figure":
    """Return a figure with a line for each run, and a marker at the epoch whose scores are reported."""
    from matplotlib.figure import Figure  # slow to import; without pyplot it needs no display
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4.4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)  # it contains the user's file name
    loss_axes, score_axes = figure.subplots(1, 2)
    style: dict[str, Any] = {"linewidth": 1.2, "alpha": 1 if len(runs) == 1 else 0.5}
    scale = 100 if metric.is_fraction else 1
    for run in runs:
        epochs, (loss, valid, test, valid_loss) = range(1, len(run.history) + 1), run.history.t().numpy()
        best_valid, best_index = metric.find_best(run.history[:, 1])
        lines = loss_axes.plot(epochs, loss, color="tab:gray", label="training", **style)
        lines += loss_axes.plot(epochs, valid_loss, color="tab:blue", label="validation", **style)
        score_axes.plot(epochs, scale * valid, color="tab:blue", **style)
        lines += score_axes.plot(epochs, scale * test, color="tab:orange", label="test", **style)
        lines += score_axes.plot(best_index + 1, scale * best_valid, "ko", label="best validation epoch", zorder=3)
    loss_axes.set(xlabel="epoch", ylabel="loss")
    score_axes.set(xlabel="epoch", ylabel=f"{metric.label} (%)" if metric.is_fraction else metric.label)
    for axes in (loss_axes, score_axes):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.grid(alpha=0.3)
    figure.legend(handles=lines, loc="outside lower center", ncols=len(lines), frameon=False)
    return figure
