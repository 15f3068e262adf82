"""Flags made from the fields of a dataclass of options."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import fields
from typing import Any

from tokenmill.core.options import flag
from tokenmill.readers.options import ReadOptions


def add_arguments(parser: argparse.ArgumentParser, options: type[Any] = ReadOptions) -> None:
    """A flag for each field that was declared with `option`."""
    groups: dict[str | None, Any] = {None: parser}
    for field in fields(options):
        if not field.metadata:
            continue
        argument = {"dest": field.name, "default": field.default, **field.metadata}
        if (title := argument.pop("group", None)) not in groups:
            groups[title] = parser.add_argument_group(title)
        if field.default is False:
            argument["action"] = "store_true"
        groups[title].add_argument(argument.pop("flag", flag(field.name)), **argument)


def given(args: argparse.Namespace) -> list[str]:
    """The reading flags that were passed, as words for another command on the same input."""
    values = {field.name: getattr(args, field.name) for field in fields(ReadOptions)}
    return [f"{flag(name)}={value}" for name, value in values.items() if value is not None]


def find_filters_here(args: argparse.Namespace) -> None:
    """As Python does, find a module in the working folder, or beside a script."""
    for name in args.filter or ():
        sys.path.append(os.path.dirname(name) if ".py" in name else "")
