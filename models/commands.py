"""What train.py does with its options: validate them, load the data, and train or predict."""

import io
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from gnnsparse.datasets import catalog
from gnnsparse.datasets.dataset import Dataset, Sizes
from gnnsparse.datasets.options import GraphOptions
from gnnsparse.models.checkpoint import Checkpoint, load_checkpoint
from gnnsparse.models.data_source import APPLICABLE_OPTIONS, USAGES, DataSource
from gnnsparse.models.errors import TrainingError, UsageError
from gnnsparse.models.hyperparameters import (
    NETWORK_OPTIONS,
    Hyperparameters,
    defaults,
    get_depth_option,
    list_models_with_option,
)
from gnnsparse.models.networks import NETWORKS, get_constructor_defaults, import_network_class
from gnnsparse.models.option_types import format_flag
from gnnsparse.models.options import Command, RunOptions
from gnnsparse.models.predictions import predict
from gnnsparse.models.tasks.node import NodeTask, compute_fingerprint
from gnnsparse.models.training import hardware, launch, output
from gnnsparse.models.training.context import SINGLE_PROCESS, DistributedContext
from gnnsparse.models.training.experiment import Experiment
from gnnsparse.models.training.inference import supports_layerwise
from gnnsparse.models.training.resume import ExperimentConfig, read_last_checkpoint, select_resume_directory
from gnnsparse.models.training.sharing import load_shared

TRAINING_OPTIONS = [
    *(option.name for option in fields(RunOptions) if option.metadata.get("is_training_only")),
    *(option.name for option in (*fields(GraphOptions), *fields(Hyperparameters))),
]


def run_command(command: Command) -> None:
    validate_command(command)
    options = RunOptions(**command.run_options)
    if options.predict:
        return predict_from_checkpoint(command, options.predict)
    device_type = hardware.select_device(options.accelerator).type
    return launch.run_on_all_ranks(partial(train_on_rank, command), device_type, options.devices, options.num_nodes)


def validate_command(command: Command) -> None:
    """Raise UsageError for options that conflict or that would have no effect."""
    options, values = RunOptions(**command.run_options), {**command.run_options, **command.data_options}
    values |= command.hyperparameters

    def reject(names: Iterable[str], reason: str) -> None:
        for name in names:
            if name in values:
                raise UsageError(f"{format_flag(name)} {reason}")

    if options.predict:
        reject(TRAINING_OPTIONS, "is for training; --predict takes all settings from the checkpoint")
    elif "fanout" not in values:
        reject(["batch_size", "keep_on"], "is for sampled training; add --fanout")
    elif (depth := values.get(unit := get_depth_option(options.model))) not in (None, len(values["fanout"])):
        raise UsageError(f"--fanout needs a number for each of the {depth} {unit}, but has {len(values['fanout'])}")
    if not options.predict:
        parameters = get_constructor_defaults(import_network_class(options.model))
        for name in (name for name in NETWORK_OPTIONS if name not in parameters):
            if options.model in NETWORKS:
                reject([name], f"is for --model {' or '.join(list_models_with_option(name))}")
            reject([name], f"has no effect: the constructor of {options.model} has no parameter {name}")
    if options.overwrite:
        reject(["resume"], "continues a run and --overwrite replaces it; choose one")

    kind = DataSource(options.dataset, command.data_options, options.root).kind
    if kind == "tables":
        reject(["dataset"], "and --edges with --nodes each name a graph; choose one")
        if not ("edges" in values and "nodes" in values and ("label" in values or options.predict)):
            raise UsageError("a graph of your own needs --edges, --nodes and, for training, --label")
    for name in (name for name in command.data_options if name not in APPLICABLE_OPTIONS[kind]):
        usages = [USAGES[other] for other, names in reversed(APPLICABLE_OPTIONS.items()) if name in names]
        reject([name], f"is for a graph given by {', or '.join(usages)}")


def train_on_rank(command: Command, context: DistributedContext) -> None:
    options = RunOptions(**command.run_options)
    source = DataSource(options.dataset, command.data_options, options.root)
    device = hardware.select_device(options.accelerator, context.local_rank)
    config = _create_config(command, source, device, context)
    settings, label = config.settings, f"{source.name}-{options.model.rpartition(':')[2]}-{options.precision}"
    hardware.create_precision_plugin(options.precision, device)  # rejects the precision before the data is loaded

    def require_memory(sizes: Sizes | None) -> None:
        if sizes and options.model in NETWORKS:
            hardware.require_memory(sizes, settings, options.precision, device, context)

    if source.kind == "built-in":
        require_memory(catalog.get_expected_sizes(source.name, options.root))
    with ExitStack() as stack:
        directory = None
        if context.is_global_zero:
            path = options.out or (_find_resume_directory(config, source, label) if options.resume else None)
            input_paths = [*source.list_files(), *filter(None, [options.config])]
            directory = stack.enter_context(
                output.claim_output_directory(
                    path, label, output.TRAINING_FILES, input_paths, options.overwrite, options.resume
                )
            )
        saved = read_last_checkpoint(directory.path if directory and options.resume else None, context)

        encoding = source.select_resume_encoding(saved.info) if saved else None
        maps_edges = bool(settings.fanout) or context.is_distributed
        load = partial(source.load, device, maps_edges, encoding, encoding is not None)
        dataset = load_shared(load, source.is_memory_mapped, context)
        require_memory(Sizes.from_data(dataset.data))
        is_streamed = context.is_distributed
        if settings.fanout:
            is_streamed = _should_stream(options.keep_on, dataset, settings, config.network_class, device, context)
        dataset = dataset.to(device, hardware.get_feature_dtype(options.precision), is_streamed)
        if context.is_global_zero:
            _print_notes(dataset)

        experiment = Experiment(config, task := NodeTask(dataset), directory, context)
        if saved:
            experiment.resume(saved)
        experiment.train(label)
        result = experiment.write_results(source.describe_options())
        if result and directory:
            print(result.format_summary(task.metric, task.baseline_name))
            print(f"Wrote {directory.path / output.RESULT}")


def predict_from_checkpoint(command: Command, checkpoint_path: Path) -> None:
    checkpoint = load_checkpoint(checkpoint_path)
    info, model = checkpoint.info, command.run_options.get("model")
    inherited = {"precision": info.precision} | ({} if info.encoding else {"dataset": info.dataset})
    options = RunOptions(**{**inherited, **command.run_options})
    if model and (model in NETWORKS or info.model in NETWORKS):
        raise UsageError(f"--model with --predict only names a class of your own; the checkpoint has {info.model!r}")
    network_class = import_network_class(model) if model else None
    network = checkpoint.network(network_class)  # fails before the data is loaded
    source = DataSource(options.dataset, command.data_options, options.root)
    source.require_same_kind(info, checkpoint_path)

    device, input_paths = hardware.select_device(options.accelerator), [*source.list_files(), checkpoint_path]
    with output.claim_output_directory(
        options.out, f"{source.name}-predictions", [output.PREDICTIONS], input_paths, options.overwrite
    ) as directory:
        dataset = source.load(device, True, info.encoding)
        is_streamed = _should_stream(options.keep_on, dataset, info.settings, type(network), device, SINGLE_PROCESS)
        dataset = dataset.to(device, hardware.get_feature_dtype(options.precision), is_streamed)
        _print_notes(dataset)
        logits = predict(checkpoint, dataset.data, options.precision, network_class=network_class)
        with directory.open(output.PREDICTIONS) as file:
            NodeTask(dataset).write_predictions(file, logits, info, with_targets=False)
        print(f"Wrote {directory.path / output.PREDICTIONS}")


def _create_config(
    command: Command, source: DataSource, device: torch.device, context: DistributedContext
) -> ExperimentConfig:
    options, overrides = RunOptions(**command.run_options), dict(command.hyperparameters)
    settings = defaults(source.name if source.kind == "built-in" else None, overrides.pop("fanout", ()), options.model)
    if overrides.get("lr_schedule") == "constant":  # the same run as without the option
        del overrides["lr_schedule"]
    settings = replace(settings, **overrides)
    if options.model in NETWORKS and settings.heads and settings.hidden % settings.heads:
        raise TrainingError(f"--hidden {settings.hidden} must be a multiple of --heads {settings.heads}")
    return ExperimentConfig(
        model=options.model,
        network_class=import_network_class(options.model),
        settings=settings,
        precision=options.precision,
        device=device.type,
        seeds=range(options.seed, options.seed + options.runs),
        processes=context.world_size,
        checkpoint_seconds=options.checkpoint_seconds,
        logger=options.logger,
    )


def _find_resume_directory(config: ExperimentConfig, source: DataSource, label: str) -> Path:
    datasets: dict[str, Dataset] = {}  # by encoding
    cpu = torch.device("cpu")

    def get_fingerprint(saved: Checkpoint) -> str:
        if source.kind == "built-in":
            return source.name
        encoding = source.select_resume_encoding(saved.info)
        if (key := repr(encoding)) not in datasets:
            datasets[key] = source.load(cpu, True, encoding, encoding is not None)
        if (fingerprint := compute_fingerprint(datasets[key])) == saved.info.fingerprint:
            return fingerprint
        # Unless the run was streamed, its fingerprint covers the features after the cast to its precision.
        return compute_fingerprint(datasets[key].to(cpu, hardware.get_feature_dtype(config.precision)))

    return select_resume_directory(config, output.list_resumable_directories(label), get_fingerprint)


def _should_stream(
    keep_on: str,
    dataset: Dataset,
    settings: Hyperparameters,
    network_class: type[nn.Module],
    device: torch.device,
    context: DistributedContext,
) -> bool:
    if keep_on != "auto":
        return keep_on == "host"
    if not supports_layerwise(network_class):  # its evaluation needs the whole graph on the device in any case
        return False
    # The ranks must agree, since streaming changes the collectives that they call.
    fits = hardware.can_keep_on_device(Sizes.from_data(dataset.data), settings, device, context)
    return context.reduce_any(not fits)[0]


def _print_notes(dataset: Dataset) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a class name's characters
    for note in dataset.notes:
        print(note, flush=True)
    if dataset.data.is_streamed:
        print("The graph and its features stay on the host, and are read in blocks", flush=True)
