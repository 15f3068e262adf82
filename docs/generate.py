"""Writes the two reference pages from the code. `--check` only says whether they are current."""

import argparse
import inspect
import re
import sys
import textwrap
from pathlib import Path

import tokenmill as tm
from tokenmill.cli.main import COMMANDS

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from public_surface import RESULTS, members, parameters, parser_of, result_members, spelled  # noqa: E402

COMMANDS_HEAD = """# Commands

<!-- `make docs` writes this page from the commands' own help. -->

`tokenmill` and `python -m tokenmill` are the same program. A CORPUS is a path without `.bin`, as in
`web_text_document`. [Installing](install.md#in-scripts) lists the exit codes.
"""
PYTHON_HEAD = """# Python reference

<!-- `make docs` writes this page from signatures and docstrings. -->

Everything here is reached from `import tokenmill as tm`, and keeps working in later releases. What
is not here is private: the subpackages, and any member that this page does not list.
A [model's call](models.md#calling-a-model) and the keys of the built-in experiments are public too.
"""
PAGES = {
    **dict.fromkeys(["curate", "why"], "curation"),
    "preprocess": "preprocess",
    "train-tokenizer": "tokenizers",
    **dict.fromkeys(["index", "search"], "search"),
    "score": "scoring",
    "view": "viewer",
    "preview": "preview",
    "experiments": "experiments",
    "generate": "generation",
    "export": "pretrained",
    "chat": "fine-tuning",
    **dict.fromkeys(["inspect", "verify", "merge", "convert"], "corpus"),
    **dict.fromkeys(["train", "eval", "trace"], "training"),
}
# A title, its pages, and the modules whose names it lists. The first that fits a name has it.
SECTIONS = [
    ("Curating", ["curation"], ("curation",)),
    ("Tokenizers", ["tokenizers"], ("tokenizers",)),
    ("Corpora", ["preprocess", "corpus"], ("prepare", "corpus")),
    (
        "Batches",
        ["loader", "objectives", "blank-infilling"],
        ("loader", "objectives", "records.bert", "tasks.transformers_trainer"),
    ),
    (
        "Experiments",
        ["experiments", "training"],
        ("experiments", "train", "tasks", "models.base", "evaluate.checkpoints"),
    ),
    ("Models and generation", ["pretrained", "generation"], ("models", "decoding")),
    ("Scoring", ["scoring"], ("evaluate",)),
    ("Tracing and viewing", ["training", "viewer"], ("runs", "viewer")),
    ("Search", ["search"], ("retrieval",)),
    ("Record inputs", ["record-inputs"], ("readers", "records")),
    ("Data loaders", ["collator", "dataloader"], ("collate", "tables.loading")),
    ("Small data sets", ["datasets"], ("tables",)),
    ("Trainer", ["trainer"], ("trainer",)),
    ("NestedMap, checks and errors", ["experiments"], ("core",)),
]


def as_text(text):
    """For a table's cell. Markup is escaped, except within backticks."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([<*\[])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def flag_row(action):
    if action.nargs == 0:
        value = ""
    else:
        value = action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
        value = {"+": f"{value}...", "*": f"[{value}...]", "?": f"[{value}]"}.get(
            action.nargs, value
        )
    usage = f"{', '.join(action.option_strings)} {value}".strip()
    meaning = (action.help or "") % vars(action)
    required = "required: " if action.required and action.option_strings else ""
    return f"| {as_text(f'`{usage}`')} | {required}{as_text(meaning)} |"


def commands_page():
    lines, first_with = [COMMANDS_HEAD], {}
    for name, summary in COMMANDS.items():
        parser = parser_of(name)
        more = f" [More]({PAGES[name]}.md)." if name in PAGES else ""
        about = f"{summary[0].upper()}{summary[1:]}. {parser.epilog or ''}".strip()
        lines += [f"## {name}\n", textwrap.fill(about + more, 100) + "\n"]
        positional, optional, *others = parser._action_groups
        groups = [("Argument", positional._group_actions + optional._group_actions)]
        groups += [(g.title[0].upper() + g.title[1:], g._group_actions) for g in others]
        for title, actions in groups:
            rows = [flag_row(each) for each in actions if each.help != argparse.SUPPRESS]
            first = first_with.setdefault((title, *rows), name)
            if rows and first != name and title != "Argument":
                lines.append(f"{title}: as for [{first}](#{first}).\n")
            elif rows:
                lines += [f"| {title} | Meaning |\n|---|---|", *rows, ""]
    return "\n".join(lines)


def signature(name, function):
    words, starred = [], False
    for each in parameters(function):
        if each.kind == each.KEYWORD_ONLY and not starred:
            words.append("*")
        starred |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        words.append(spelled(each))
    return f"{name}({', '.join(words)})"


def summary(value):
    return as_text(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0])


def entry(name):
    value = getattr(tm, name)
    call = textwrap.fill(signature(f"tm.{name}", value), 100, subsequent_indent="    ")
    lines = [f"### {name}\n", f"```text\n{call}\n```\n", textwrap.fill(summary(value), 100) + "\n"]
    if not inspect.isclass(value):
        return lines
    found, notes = members(value), []
    bases = [b.__name__ for b in value.__mro__[1:] if getattr(tm, b.__name__, None) is b]
    if bases:
        notes.append(f"It has the members of [{bases[0]}](#{bases[0].lower()}).")
    given = {each.name for each in parameters(value)}
    if data := [key for key, member in found.items() if member is None]:
        shown = [f"`{key}`" for key in data if not given <= set(data) or key not in given]
        whole = ["its arguments"] if given and given <= set(data) else []
        notes.append(f"Attributes: {', '.join(whole + shown)}.")
    if notes:
        lines.append(textwrap.fill(" ".join(notes), 100) + "\n")
    rows = [
        f"- `{signature(key, member) if callable(member) else key}` {summary(member)}".rstrip()
        for key, member in found.items()
        if member is not None
    ]
    return [*lines, *rows, ""] if rows else lines


def python_page():
    lines, left = [PYTHON_HEAD], sorted(tm.__all__, key=str.lower)
    for title, pages, homes in SECTIONS:
        prefixes = tuple(f"tokenmill.{home}." for home in homes)
        names = [name for name in left if f"{tm._HOMES[name]}.".startswith(prefixes)]
        left = [name for name in left if name not in names]
        links = ", ".join(f"[{page.replace('-', ' ')}]({page}.md)" for page in pages)
        lines += [f"## {title}\n", f"See {links}.\n"]
        lines += [line for name in names for line in entry(name)]
    if left:
        sys.exit(f"No section has {', '.join(left)}. Add the module to SECTIONS in {__file__}.")
    lines.append("## Results\n\n| From | Members |\n|---|---|")
    lines += [f"| {call} | `{'`, `'.join(result_members(RESULTS[call]))}` |" for call in RESULTS]
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for name, text in (("commands.md", commands_page()), ("python.md", python_page())):
        if not check:
            (DOCS / "reference" / name).write_text(text)
        elif (DOCS / "reference" / name).read_text() != text:
            sys.exit(f"docs/reference/{name} is out of date. Run `make docs`.")


if __name__ == "__main__":
    main()
