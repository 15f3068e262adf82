"""tokenmill view"""

from __future__ import annotations

import argparse

from tokenmill.cli.experiment_flags import add_device_flag
from tokenmill.cli.terminal import show, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="runs, corpora, curations, or folders of them")
    add("--port", type=int, metavar="N", help="the port (default: 8642, or else a free one)")
    add("--host", default="127.0.0.1", metavar="H", help="where to listen (default: %(default)s)")
    add("--no-browser", action="store_true", help="only print the address")
    add_device_flag(parser)


def run(args: argparse.Namespace) -> None:
    from tokenmill.cli.search import quieten_loaders
    from tokenmill.viewer.server import view

    def announce(address: str) -> None:
        show(address)
        tell("Open that address. Ctrl-C stops the viewer.")

    quieten_loaders()
    options = {"port": args.port, "host": args.host, "device": args.device}
    view(args.paths, browser=not args.no_browser, on_start=announce, **options)
