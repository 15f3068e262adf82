"""The flags that say how inputs are read."""

from __future__ import annotations

import argparse
from dataclasses import fields

from tokenmill.readers.options import DOCUMENT_UNITS, FORMATS, QUOTINGS, ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading (needed only where the content leaves a doubt)")
    add.add_argument("--input-format", choices=FORMATS, help="the format (default: by the content)")
    add.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8 or -16)")
    add.add_argument("--delimiter", metavar="CHAR", help="between CSV's cells, such as ';' or tab")
    add.add_argument("--quoting", choices=QUOTINGS, help="none: quotes in CSV and TSV are text")
    add.add_argument("--records-key", metavar="KEY", help="where a JSON object has its records")
    add.add_argument("--document-per", choices=DOCUMENT_UNITS, help="in plain text (default: line)")


def given(args: argparse.Namespace) -> list[str]:
    """The flags that were passed, as words for another command that reads the same input."""
    values = {field.name: getattr(args, field.name) for field in fields(ReadOptions)}
    return [f"--{name.replace('_', '-')}={x}" for name, x in values.items() if x is not None]
