"""The flags that choose and change an experiment, under our names and Lingvo's."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.core.errors import ConfigError

SAMPLING = {"max_new_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int}


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="run this module or .py file first, for its experiments and models; may be repeated",
    )


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        metavar="NAME",
        help="such as cpu, cuda:1 or mps (default: auto, torch's accelerator or else the CPU)",
    )


def add_decoding_flags(parser: argparse._ActionsContainer, kinds: Mapping[str, type]) -> None:
    for name, kind in kinds.items():
        text = "of the beam search" if "coverage" in name else "as for tokenmill generate"
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=text)


def chosen_decoding(args: argparse.Namespace, kinds: Mapping[str, type]) -> dict[str, Any]:
    return {name: value for name in kinds if (value := getattr(args, name)) is not None}


def add_experiment_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="an experiment, such as lm.gpt.Tiny"
    )
    add_import_flag(parser)
    parser.add_argument("--dataset", metavar="NAME", help="one of the experiment's named data sets")
    parser.add_argument(
        "--set",
        dest="changes",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, such as data.train=CORPUS or train.steps=100; may be repeated",
    )
    parser.add_argument(
        "--set-file",
        dest="changes",
        action="append",
        type=Path,
        metavar="FILE",
        help="changes from a file of KEY : VALUE lines; the last value of a key wins",
    )
    lingvo = parser.add_argument_group("Lingvo's flags")
    lingvo.add_argument("--model", metavar="NAME", help="the experiment")
    either = lingvo.add_mutually_exclusive_group()
    either.add_argument("--model_params_override", metavar="K:V;K:V", help="changes, before --set")
    either.add_argument("--model_params_file_override", metavar="FILE", help="the same, in a file")
    for flag, key in (("--enable_asserts", "asserts"), ("--enable_check_numerics", "numerics")):
        lingvo.add_argument(
            flag, dest=key, nargs="?", const="true", metavar="BOOL", help=f"sets checks.{key}"
        )
        lingvo.add_argument(
            f"--no{flag[2:]}", dest=key, action="store_const", const="false", help=argparse.SUPPRESS
        )


def chosen_name(args: argparse.Namespace) -> str | None:
    if args.name and args.model:
        raise ConfigError(f"both {args.name} and --model {args.model} are named. Give one.")
    return args.name or args.model


def chosen_overrides(args: argparse.Namespace) -> list[tuple[str, object]]:
    from tokenmill.core.config_text import parse_overrides, read_overrides
    from tokenmill.core.overrides import entries

    found: list[tuple[str, object]] = [*parse_overrides(args.model_params_override or "")]
    if args.model_params_file_override:
        found += read_overrides(args.model_params_file_override)
    for change in args.changes:
        found += read_overrides(change) if isinstance(change, Path) else entries(change)
    switches = {"checks.asserts": args.asserts, "checks.numerics": args.numerics}
    return found + [(key, value) for key, value in switches.items() if value is not None]
