"""Command-line flags."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from dptta_jax.config.files import read_config
from dptta_jax.config.options import rule_of
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(f"python -m dptta_jax.{command}", None, description, epilog, [], formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def config_parser(command: str, description: str | None, example: str) -> Parser:
    parser = Parser(command, description, _fields_help())
    parser.add_argument("--config", required=True, help=f"a config file, or a built-in name such as {example}")
    return parser


def add_job_flags(parser: Parser) -> None:
    parser.add_argument("--workdir", help="a folder or gs:// path; the same one resumes (default: new, under runs/)")
    parser.add_argument("--dry_run", action="store_true", help="check everything and show the plan, but run nothing")
    hosts = parser.add_argument_group("several hosts (the scripts in launch/ set these)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num_processes", type=int)
    hosts.add_argument("--process_id", type=int)
    hosts.add_argument("--detect_cluster", action="store_true", help="take those three from the TPU pod or Slurm")


def dotted_flags(words: Sequence[str], groups: Sequence[str]) -> dict[str, dict[str, str]]:
    """Reads `--GROUP.field=value`, `--GROUP.field value`, and a bare `--GROUP.field` as True."""
    found: dict[str, dict[str, str]] = {group: {} for group in groups}
    rest = list(words)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        group, _, name = flag.removeprefix("--").partition(".")
        if not flag.startswith("--") or group not in groups or not name:
            known = [f"--config.{field}" for field in Config.options()]
            near = [option for option in known if option.endswith("." + flag.lstrip("-"))]
            mend = f"Did you mean {near[0]}=...?" if near else suggestion(flag, known)
            raise UserError(f"Unknown argument {flag}. {mend if mend.startswith('Did') else 'See --help.'}")
        found[group][name] = value if equals else rest.pop(0) if rest and not rest[0].startswith("--") else "True"
    return found


def single_config(name: str, words: Sequence[str]) -> Config:
    config, sweep = read_config(name)
    if sweep is not None:
        raise UserError(f"{name} is a sweep. Run it with python -m dptta_jax.sweep.")
    config = config.updated(dotted_flags(words, ["config"])["config"])
    if config.tuning_rates:
        raise UserError("tuning_rates takes several runs. Give the same flags to python -m dptta_jax.sweep.")
    return config


def _fields_help() -> str:
    lines = ["config fields, set as --config.FIELD=VALUE:"]
    for name, field in Config.options().items():
        default = "" if field.default is None else f" (default: {field.default})"
        lines.append(f"  {name}: {rule_of(field).wording}{default}")
        lines.append(textwrap.fill(field.description or "", 110, initial_indent=" " * 6, subsequent_indent=" " * 6))
    return "\n".join(lines)
