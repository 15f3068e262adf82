"""tokenmill search"""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from tokenmill.cli.index import FOLDER_HELP
from tokenmill.cli.terminal import show, show_styled
from tokenmill.core.errors import ConfigError, DataError, require_whole
from tokenmill.core.text import excerpt, printable

if TYPE_CHECKING:
    from rich.text import Text

_FOUND, _PLACE, _NOTE = "bold yellow", "cyan", "dim"
_SHOWN_STEPS, _SHOWN_CHARS = 8, 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A corpus without an index gets one first. Put -- before a TEXT that starts with -."
    )
    add = parser.add_argument
    add("source", metavar="CORPUS_OR_RUN", help="a corpus's path without `.bin`, or a run folder")
    add("query", nargs="?", metavar="TEXT", help="what to find; - reads it from stdin")
    add("--ids", action="store_true", help="TEXT is token ids, with spaces or commas between them")
    add("--spans", action="store_true", help="mark the longest stretches of TEXT that occur")
    add("--min-tokens", type=int, metavar="N", help="the shortest such stretch (default: 8)")
    add("--limit", type=int, metavar="N", help="hits to show (default: 10, or 3 for each stretch)")
    against = "in place of TEXT: list the items of these benchmark files that the run trained on"
    add("--against", nargs="+", metavar="FILE", help=against)
    add("--against-keys", nargs="+", metavar="KEY", help="their fields to match (default: all)")
    add(
        "--step", type=int, metavar="N", help="look at the steps up to this one (default: the last)"
    )
    add("--folder", metavar="DIR", help=FOLDER_HELP)
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    quieten_loaders()
    from tokenmill.retrieval.leaks import find_contamination
    from tokenmill.retrieval.searching import search

    if (args.query is None) == (args.against is None):
        raise ConfigError("Give either a TEXT to find, or --against FILE.")
    unused = ["ids", "spans", "folder"] if args.against else ["against_keys"]
    for name in unused if args.spans else [*unused, "min_tokens"]:
        if (value := getattr(args, name)) is not None and value is not False:
            raise ConfigError(f"--{name.replace('_', '-')} has no effect here. Leave it out.")
    require_whole(0, limit=args.limit or 0)
    limit = args.limit if args.limit is not None else 3 if args.spans or args.against else 10
    if args.against:
        result = find_contamination(
            args.source, args.against, step=args.step, keys=args.against_keys
        )
    else:
        least = {} if args.min_tokens is None else {"min_tokens": args.min_tokens}
        options = {"spans": args.spans, "limit": limit, "step": args.step, "folder": args.folder}
        result = search(args.source, _query(args), **options, **least)
    if args.json:
        show(json.dumps(result))
    elif args.against:
        _show_items(result, limit)
    elif args.spans:
        show_spans(result)
    else:
        _show_hits(result["hits"], "")
        show(_counted(result["count"], len(result["hits"])).capitalize() + ".")


def quieten_loaders() -> None:
    """What they say of their epochs is for a run that starts."""
    logging.getLogger("tokenmill.loader").setLevel(logging.WARNING)


def _query(args: argparse.Namespace) -> str | list[int]:
    if args.query == "-" and sys.stdin is None:
        raise ConfigError("TEXT is -, and stdin is closed. Add < FILE.")
    given = sys.stdin.buffer.read() if args.query == "-" else os.fsencode(args.query)
    try:
        text = given.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"TEXT is not UTF-8 at byte {error.start}. Convert it.") from None
    if args.query == "-":  # A file's last line ends with a newline, which is not meant.
        text = text.removesuffix("\n").removesuffix("\r")
    if not args.ids:
        return text
    words = text.strip().strip("[]").replace(",", " ").split()
    if wrong := [word for word in words if not (word.isdecimal() and len(word) < 19)]:
        raise ConfigError(f"{excerpt(wrong[0])} is not a token id. Write ids like 464,3290.")
    return list(map(int, words))


def show_spans(result: dict[str, Any]) -> None:
    from rich.text import Text

    query, spans = result["query"], result["spans"]
    parts = list(query) if isinstance(query, str) else [f"{number} " for number in query]
    marked, at = Text(), 0
    for number, span in enumerate(spans, 1):  # One that overlaps the last is marked from its end.
        marked.append(printable("".join(parts[at : span["start"]])))
        own = printable("".join(parts[max(at, span["start"]) : span["stop"]]))
        marked.append(f"«{own}»", _FOUND).append(f"[{number}]", _PLACE)
        at = span["stop"]
    show_styled(marked.append(printable("".join(parts[at:]))))
    for number, span in enumerate(spans, 1):
        own = _on_one_line("".join(parts[span["start"] : span["stop"]]))
        note = _counted(span["count"], len(span["hits"]))
        show_styled(
            Text.assemble("\n", (f"[{number}] ", _PLACE), (f"«{own}»", _FOUND), f": {note}")
        )
        _show_hits(span["hits"], "    ")
    if not spans:
        show(f"\nNo stretch of {result['min_tokens']} tokens or more of this text is in the data.")


def _show_items(result: dict[str, Any], limit: int) -> None:
    from rich.text import Text

    for item in result["items"]:
        place = printable(f"{item['path']}:{item['line']}"), _FOUND
        show_styled(Text.assemble(place, f"  first at step {item['first_step']}"))
        show(f"  {_on_one_line(item['text'])}")
        for hit in [hit for hit in item["hits"] if hit["steps"]][:limit]:
            show_styled(_place(hit, "  "))
    seen, later = len(result["items"]), result["in_data"] - len(result["items"])
    rest = f" The text of {later:,} more is in its corpora, and was not read by then." * (later > 0)
    step, total = result["step"], result["total"]
    show(f"By step {step} the run had trained on {seen:,} of {total:,} items.{rest}")
    if result["unsure"]:
        show(f"{result['unsure']:,} others could not be ruled out: see the warnings.")


def _show_hits(hits: list[dict[str, Any]], indent: str) -> None:
    from rich.text import Text

    for hit in hits:
        before, own, after = (_on_one_line(hit[name]) for name in ("before", "text", "after"))
        show_styled(_place(hit, indent))
        show_styled(Text.assemble(f"{indent}  ", before, (f"«{own}»", _FOUND), after))


def _place(hit: dict[str, Any], indent: str) -> Text:
    from rich.text import Text

    origin = f"{hit['path']}:{hit['line']}" if hit["path"] else "(origin unknown)"
    where = f"  {os.path.basename(hit['corpus'])}, document {hit['document']}, token {hit['start']}"
    line = Text.assemble(indent, (printable(origin), _PLACE), (printable(where), _NOTE))
    if "steps" in hit:
        steps, more = hit["steps"][:_SHOWN_STEPS], len(hit["steps"]) - _SHOWN_STEPS
        listed = (
            f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}" if steps else "no step"
        )
        line.append(
            f"  {hit['split'] or 'no'} split, {listed}" + f" and {more:,} more" * (more > 0)
        )
    return line


def _counted(count: int, shown: int) -> str:
    rest = f", of which {shown:,} shown" if shown < count else ""
    return f"{count:,} hit{'s' * (count != 1)}{rest}"


def _on_one_line(text: str) -> str:
    if len(text) > _SHOWN_CHARS:
        text = f"{text[: _SHOWN_CHARS // 2]} … {text[-_SHOWN_CHARS // 2 :]}"
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
