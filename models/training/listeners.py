"""The listeners of a run: progress bar, timer, stopping conditions and checkpoints."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from gnnsparse.models.errors import TrainingInterruptedError
from gnnsparse.models.training.hardware import get_synchronized_time
from gnnsparse.models.training.module import EpochListener, TrainingModule
from gnnsparse.models.training.run_state import RunState, Timing, should_stop_early

REDRAW_SECONDS = 0.25
GPU_CHECK_EPOCHS = 50


class ProgressBar(EpochListener):
    """One bar for the epochs of all runs together. Close it after the last run."""

    def __init__(self, description: str, total: int, initial: int = 0, is_visible: bool = True) -> None:
        self._bar = tqdm(
            desc=description,
            total=total,
            initial=initial,
            unit="epoch",
            mininterval=REDRAW_SECONDS,
            disable=not is_visible,
        )

    def on_epoch_end(self, module: TrainingModule) -> None:
        if self._bar.update():  # reading a score synchronises with the GPU, so do it only when the bar is redrawn
            self._show_scores(module)

    def on_run_end(self, module: TrainingModule) -> None:
        self._bar.total -= module.settings.epochs - module.history.epoch_count  # the epochs that early stopping skips
        self._show_scores(module)

    def close(self) -> None:
        self._bar.close()

    def _show_scores(self, module: TrainingModule) -> None:
        scores = module.history.get_latest()
        valid = module.loop.task.metric.format_score(scores.valid, decimals=1)
        self._bar.set_postfix_str(f"loss {scores.loss:.3f}, valid {valid}", refresh=False)


class EpochTimer(EpochListener):
    """Measures wall-clock time. The warm-up epochs, which compile kernels and capture graphs, are timed separately."""

    def __init__(self, resumed_timing: Timing) -> None:
        self._resumed_timing = resumed_timing
        self._epoch_count = 0

    def on_run_start(self, module: TrainingModule) -> None:
        self._start = get_synchronized_time(module.device)

    def on_epoch_start(self, module: TrainingModule) -> None:
        if self._epoch_count == module.loop.warm_up_epochs:
            self._warm_up_seconds = get_synchronized_time(module.device) - self._start
        self._epoch_count += 1

    def get_timing(self, module: TrainingModule) -> Timing:
        """Return the timing up to now, including the time before the run was resumed."""
        seconds = get_synchronized_time(module.device) - self._start
        warm_up_epochs = min(self._epoch_count, module.loop.warm_up_epochs)
        warm_up_seconds = self._warm_up_seconds if self._epoch_count > warm_up_epochs else seconds
        timing = Timing(
            warm_up_seconds=warm_up_seconds,
            warm_up_epochs=warm_up_epochs,
            seconds=seconds - warm_up_seconds,
            epochs=self._epoch_count - warm_up_epochs,
            training_warm_up_seconds=sum(module.training_seconds[:warm_up_epochs]),
            training_seconds=sum(module.training_seconds[warm_up_epochs:]),
        )
        return self._resumed_timing.add(timing)


class StoppingConditions(EpochListener):
    """Raises on a non-finite loss, and applies `early_stopping_epochs`. All ranks have the same scores."""

    def on_epoch_end(self, module: TrainingModule) -> None:
        history = module.history
        # The check synchronises with the GPU, which nothing else does between the replays of a static loop.
        if module.device.type == "cpu" or not module.loop.is_static or history.epoch_count % GPU_CHECK_EPOCHS == 0:
            history.require_finite_loss()
        if module.settings.early_stopping_epochs and should_stop_early(
            history.scores, module.settings, module.loop.task.metric
        ):
            module.trainer.should_stop = True


class Checkpointer(EpochListener):
    """Calls `save` between epochs: every `interval_seconds`, before SIGINT or SIGTERM ends the run, and at its end.

    All ranks save and stop after the same epoch, whichever of them received the signal.
    """

    def __init__(self, timer: EpochTimer, save: Callable[[RunState], None], interval_seconds: float) -> None:
        self._timer, self._save, self._interval_seconds = timer, save, interval_seconds
        self._is_interrupted = False

    @contextmanager
    def defer_sigint(self) -> Iterator[None]:
        """Let the epoch finish after the first SIGINT, since a partial update cannot be saved. A second aborts it."""
        if not _is_main_thread():
            yield
            return
        previous_handler = signal.getsignal(signal.SIGINT)

        def handle_sigint(*_: object) -> None:
            self._record_interrupt()
            signal.signal(signal.SIGINT, previous_handler)

        if previous_handler is signal.default_int_handler:
            signal.signal(signal.SIGINT, handle_sigint)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)  # Lightning would leave SIGINT ignored

    def on_run_start(self, module: TrainingModule) -> None:
        self._deadline = time.monotonic() + self._interval_seconds
        # Lightning's handler stops in the middle of an epoch, and starts a broadcast that the other ranks do not
        # expect. Lightning restores the original handler when the run ends.
        if _is_main_thread():
            signal.signal(signal.SIGTERM, self._record_interrupt)

    def on_epoch_end(self, module: TrainingModule) -> None:
        is_interrupted, is_due = module.loop.context.reduce_any(
            self._is_interrupted, time.monotonic() >= self._deadline
        )
        if is_interrupted or is_due:
            self._save_state(module)
            self._deadline = time.monotonic() + self._interval_seconds
        if is_interrupted:
            raise create_interrupted_error(module)

    def on_run_end(self, module: TrainingModule) -> None:
        self._save_state(module)
        if module.loop.context.reduce_any(self._is_interrupted)[0]:
            raise create_interrupted_error(module)

    def _save_state(self, module: TrainingModule) -> None:
        self.state = module.get_run_state(self._timer.get_timing(module))
        self._save(self.state)

    def _record_interrupt(self, *_: object) -> None:
        self._is_interrupted = True


def create_interrupted_error(module: TrainingModule) -> TrainingInterruptedError:
    epoch_count = module.history.epoch_count if hasattr(module, "history") else 0
    return TrainingInterruptedError(f"interrupted after {epoch_count} epochs of seed {module.loop.seed}")


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
