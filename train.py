"""Train a graph neural network to classify nodes; write its scores, curves, checkpoints and predictions to OUT."""

import argparse
import json
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import yaml

from gnnsparse.datasets.tables import Tables
from gnnsparse.models.commands import run_command
from gnnsparse.models.errors import UsageError, format_user_error
from gnnsparse.models.hyperparameters import Hyperparameters, describe_default
from gnnsparse.models.option_types import format_flag
from gnnsparse.models.options import Command, RunOptions

EXAMPLES = """\
examples:
  %(prog)s --precision bf16
  %(prog)s --dataset cora --model gat --runs 10 --early-stopping-epochs 100
  %(prog)s --edges edges.csv --nodes nodes.csv --label kind --out results
  %(prog)s --predict results/best.ckpt --edges new_edges.csv --nodes new_nodes.csv
  %(prog)s --dataset ogbn-products --model sage --fanout 15 10 5 --devices 4
  %(prog)s --config run.toml --model my_package.networks:MyNetwork --logger tensorboard"""
# The dataclasses that declare the options, in the order of Command's fields, with their section in --help.
SECTIONS: dict[Any, tuple[str, str | None]] = {
    RunOptions: ("training", None),
    Tables: ("your own graph", "A COLUMN is a name, or a position such as 1 or -1."),
    Hyperparameters: ("hyperparameters", "The first default applies to your own files and to all unlisted data sets."),
}
OPTIONS = {option.name: option for declaration in SECTIONS for option in fields(declaration)}
CONFIG_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    # BaseLoader keeps every scalar as a string, so a column named 010 or no is not reinterpreted.
    **dict.fromkeys((".yaml", ".yml"), partial(yaml.load, Loader=yaml.BaseLoader)),
}


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)  # main prints it as one line, without the usage


def build_parser() -> ArgumentParser:
    """Return a parser whose namespace has only the options that were given."""
    parser = ArgumentParser(
        usage="%(prog)s [options]",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--version", action="version", version=f"gnnsparse {metadata.version('gnnsparse')}")
    groups: dict[str, Any] = {}
    for declaration, (default_title, description) in SECTIONS.items():
        for option in fields(declaration):
            if (title := option.metadata.get("group", default_title)) not in groups:
                groups[title] = parser.add_argument_group(title, description)
            default = describe_default(option.name) if declaration is Hyperparameters else option.default
            groups[title].add_argument(format_flag(option.name), **_get_argparse_arguments(option, default))
    return parser


def _get_argparse_arguments(option: Field[Any], default: object) -> dict[str, Any]:
    help_text = option.metadata["help"]
    if default is not False and default not in (None, MISSING, ()):
        help_text += f" (default: {default})"
    arguments = {"help": help_text.replace("%", "%%")}
    if option.default is False:
        return arguments | {"action": "store_true"}
    arguments |= {key: option.metadata[key] for key in ("choices", "nargs", "metavar") if key in option.metadata}
    parse = option.metadata.get("type", str.lower if "choices" in arguments else str)
    return arguments | {"type": _preserve_error_message(parse)}


def _preserve_error_message(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would replace the message of a ValueError with "invalid value"."""

    def parse_argument(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse_argument


def read_config(path: Path, parser: ArgumentParser) -> dict[str, Any]:
    """Return the options in a TOML, YAML or JSON file, parsed exactly as on the command line."""
    if path.suffix.lower() not in CONFIG_PARSERS:
        raise UsageError(f"--config must name a file that ends in {', '.join(CONFIG_PARSERS)}; got {path}")
    try:
        text = path.read_text("utf-8-sig")
        content = CONFIG_PARSERS[path.suffix.lower()](text)
        if not isinstance(content := {} if content is None else content, dict):  # YAML with only comments is None
            raise UsageError("expected a mapping from option names to values")
        arguments = [argument for key, value in content.items() for argument in _convert_config_entry(key, value)]
        return vars(parser.parse_args(arguments))
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}") from error
    except (UsageError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"--config {path}: {' '.join(str(error).split())}") from error


def _convert_config_entry(key: str, value: object) -> list[str]:
    option = OPTIONS.get(key.replace("-", "_"))
    if option is None or option.name == "config":
        raise UsageError(f"unknown option {key!r}")
    if value in (None, [], "", "null", "~"):  # BaseLoader returns YAML's null as one of these strings
        return []
    flag, items = format_flag(option.name), value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items) or (len(items) != 1 and "nargs" not in option.metadata):
        raise UsageError(f"invalid value for {key}: {value!r}")
    answer = {"true": "yes", "yes": "yes", "false": "no", "no": "no"}.get(str(value).lower())
    if option.default is False:
        if answer is None:
            raise UsageError(f"{key} must be true or false; got {value!r}")
        return [flag] if answer == "yes" else []
    if answer and option.type == bool | None:
        items = [answer]
    return [f"{flag}={items[0]}"] if len(items) == 1 else [flag, *map(str, items)]


def parse_command(argv: Sequence[str] | None) -> Command:
    parser = build_parser()
    values = vars(parser.parse_args(argv))
    if "config" in values:
        values = read_config(values["config"], parser) | values
    names_by_section = ([option.name for option in fields(declaration)] for declaration in SECTIONS)
    return Command(*({name: values[name] for name in names if name in values} for names in names_by_section))


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run_command(parse_command(argv))
    except (Exception, KeyboardInterrupt) as error:
        if (message := format_user_error(error)) is None:
            raise
        parser = ArgumentParser()
        parser.exit(2 if isinstance(error, UsageError) else 1, f"{parser.prog}: error: {message}\n")


if __name__ == "__main__":
    main()
