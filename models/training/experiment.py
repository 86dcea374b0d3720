"""Train from several seeds, write checkpoints on the way, and write the results."""

import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from functools import partial
from statistics import fmean

import torch
from pytorch_lightning.loggers import Logger, TensorBoardLogger
from torch import Tensor

from gnnsparse.models.checkpoint import Checkpoint, ModelInfo
from gnnsparse.models.errors import TrainingError, TrainingInterruptedError
from gnnsparse.models.training import output
from gnnsparse.models.training.context import SINGLE_PROCESS, DistributedContext
from gnnsparse.models.training.curves import plot_curves, write_metrics
from gnnsparse.models.training.listeners import ProgressBar
from gnnsparse.models.training.results import Result
from gnnsparse.models.training.resume import (
    ExperimentConfig,
    describe_differences,
    find_resume_mismatch,
    list_run_settings,
)
from gnnsparse.models.training.run import train_run
from gnnsparse.models.training.run_state import RunState
from gnnsparse.models.training.task import Task


class Experiment:
    """The runs of one command. last.ckpt holds their complete state, and all other files are derived from it.

    Every rank makes the same calls. Only rank 0 has a `directory`.
    """

    def __init__(
        self,
        config: ExperimentConfig,
        task: Task,
        directory: output.OutputDirectory | None,
        context: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.config, self.task, self.directory, self.context = config, task, directory, context
        self.runs: list[RunState] = []
        self.info = ModelInfo(
            model=config.model,
            settings=config.settings,
            precision=config.precision,
            device=config.device,
            processes=config.processes,
            planned_runs=len(config.seeds),
            **task.describe_data(with_fingerprint=context.local_rank == 0),
        )
        self._require_equal_ranks()
        for seed in config.seeds[: task.split_count]:
            task.select_seed(seed).validate()

    def resume(self, saved: Checkpoint) -> None:
        if self.directory:
            path = self.directory.path / output.LAST
            if mismatch := find_resume_mismatch(self.config, saved, lambda: self.info.fingerprint):
                raise TrainingError(f"cannot resume {path}: {mismatch}")
            print(f"Resuming {path} after epoch {saved.epoch} of seed {saved.seed}", file=sys.stderr)
        self.context.barrier()  # no rank uses the checkpoint before rank 0 has accepted it
        self.runs = saved.runs

    def train(self, label: str) -> None:
        config, epochs = self.config, self.config.settings.epochs
        finished_count = sum(run.is_finished(config.settings, self.task.metric) for run in self.runs)
        finished_epochs = sum(len(run.history) for run in self.runs[:finished_count])
        total = finished_epochs + (len(config.seeds) - finished_count) * epochs
        initial = sum(len(run.history) for run in self.runs)
        with closing(ProgressBar(f"{label} on {config.device}", total, initial, self.context.is_global_zero)) as bar:
            if 0 < finished_count == len(self.runs):  # the evaluator may have failed after the last checkpoint
                self._add_official_scores()
            for index in range(finished_count, len(config.seeds)):
                seed, resume_state = config.seeds[index], self.runs[index] if index < len(self.runs) else None
                try:
                    train_run(
                        self.task.select_seed(seed),
                        config.network_class,
                        config.settings,
                        config.precision,
                        seed,
                        loggers=self._create_loggers(seed, resume_state),
                        listeners=[bar],
                        resume_state=resume_state,
                        save=self._save,
                        save_interval_seconds=config.checkpoint_seconds,
                        context=self.context,
                    )
                except TrainingInterruptedError as error:
                    raise TrainingInterruptedError(f"{error}; the same command with --resume continues it") from error
                self._add_official_scores()

    def write_results(self, data_options: Mapping[str, object]) -> Result | None:
        """Write the remaining files, and result.json last. Return the result on rank 0."""
        config, best, metric, directory = self.config, self._get_best_run(), self.task.metric, self.directory
        if directory:
            self._write_best_and_metrics(directory)
        best_output = self._predict(best)
        if directory is None:
            return None
        with directory.open(output.PREDICTIONS) as file:
            self.task.select_seed(best.seed).write_predictions(file, best_output, self.info, with_targets=True)
        with directory.open(output.CURVES) as file:
            run_count = f", {len(self.runs)} runs" if len(self.runs) > 1 else ""
            title = f"{config.model} on {self.info.dataset}, precision {config.precision}{run_count}"
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")  # the font may lack a file name's script
                plot_curves(self.runs, metric, title).savefig(file, format="png")

        settings = {
            "dataset": self.info.dataset,
            **data_options,
            **{name: getattr(config, name) for name in ("model", "precision", "device")},
            **{name: value for name, value in asdict(config.settings).items() if value is not None},
            "processes": config.processes,
            "keep_on": "host" if self.task.graph.is_streamed else "device",
        }
        baseline = fmean(self.task.select_seed(seed).compute_baseline_score() for seed in config.seeds)
        runs = [run.summarize(metric) for run in self.runs]
        result = Result.from_runs(metric, runs, baseline, settings, self.task.notes)
        with directory.open(output.RESULT) as file:
            file.write(result.to_json().encode())
        return result

    def _require_equal_ranks(self) -> None:
        """Each machine has its own command line and its own files."""
        local = list_run_settings(self.config, self.config.seeds[0])
        local |= {"runs": len(self.config.seeds), "devices": self.context.local_world_size}
        if self.context.local_rank == 0:
            local["data"] = self.info.fingerprint
        first, *others = map(json.loads, self.context.all_gather_bytes(json.dumps(local).encode()))
        for rank, other in enumerate(others, start=1):
            if differences := describe_differences(other, first):
                raise TrainingError(f"rank {rank} differs from rank 0: it has {differences}")

    def _create_loggers(self, seed: int, resume_state: RunState | None) -> list[Logger]:
        if not (self.config.logger and self.directory):
            return []
        # TensorBoard discards the events from `purge_step` on, which a killed run may have logged after its checkpoint.
        purge_step = len(resume_state.history) if resume_state else 0
        name, version = output.TENSORBOARD, f"seed-{seed}"
        return [TensorBoardLogger(self.directory.path, name, version, default_hp_metric=False, purge_step=purge_step)]

    def _predict(self, run: RunState) -> Tensor:
        task = self.task.select_seed(run.seed)
        with torch.random.fork_rng(devices=[]):
            network = task.build_network(self.config.network_class, self.config.settings)
        network.load_state_dict(run.best_weights)
        return task.predict(network, self.config.precision, self.context)

    def _add_official_scores(self) -> None:
        """Score the last run, whose checkpoints are already on disk, with the data set's own evaluator."""
        run = self.runs[-1]
        if run.official is None:
            run.official = self.task.select_seed(run.seed).compute_official_scores(partial(self._predict, run))
            if run.official:
                self._save(run)

    def _save(self, run: RunState) -> None:
        self.runs[self.config.seeds.index(run.seed) :] = [run]
        # A finished run needs only its scores, and its weights if it is the best.
        best = self._get_best_run()
        for finished in self.runs[:-1]:
            finished.latest, finished.best_weights = {}, finished.best_weights if finished is best else {}
        if self.directory:
            with self.directory.open(output.LAST) as file:
                Checkpoint(self.info, run.latest["weights"], run.seed, len(run.history), self.runs).write(file)
            self._write_best_and_metrics(self.directory)
        self.context.barrier()  # if a rank exits early, the launcher terminates rank 0 while it writes

    def _write_best_and_metrics(self, directory: output.OutputDirectory) -> None:
        best = self._get_best_run()
        epoch = best.summarize(self.task.metric).best_epoch
        with directory.open(output.BEST) as file:
            Checkpoint(self.info, best.best_weights, best.seed, epoch, runs=[]).write(file)
        with directory.open(output.METRICS) as file:
            write_metrics(file, self.runs)

    def _get_best_run(self) -> RunState:
        """Return the first run with the best validation score."""
        find_best = self.task.metric.find_best
        scores = torch.tensor([find_best(run.history[:, 1])[0] for run in self.runs], dtype=torch.float64)
        return self.runs[find_best(scores)[1]]
