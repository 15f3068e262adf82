"""Serves the page and its answers, to whoever has the token and names this host."""

from __future__ import annotations

import inspect
import ipaddress
import json
import logging
import os
import secrets
import socket
import threading
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tokenmill.core.errors import ConfigError, TokenmillError, import_extra, require_whole
from tokenmill.core.files import StrPath, explain
from tokenmill.viewer.answers import QUESTIONS, Answers
from tokenmill.viewer.shelf import Shelf

_log = logging.getLogger(__name__)
_USUAL_PORT = 8642
_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    # plotly writes styles of its own.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data: blob:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_PARSERS = {"int": int, "float": float, "str": str}


def view(
    paths: StrPath | Sequence[StrPath],
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    browser: bool = True,
    device: str = "auto",
    on_start: Callable[[str], None] | None = None,
) -> None:
    """Serve the viewer of these runs, corpora, curations or folders of them, until interrupted.
    `on_start` gets its address, which is logged otherwise. Without a `port`, a free one is taken.
    """
    uvicorn = import_extra("uvicorn", "view")
    shelf = Shelf([paths] if isinstance(paths, str | os.PathLike) else paths)
    with closing(Answers(shelf, device)) as answers, _listening(host, port) as listener:
        token = secrets.token_urlsafe(18)
        app, bound = _app(answers, token, host, listener), listener.getsockname()
        shown = socket.gethostname() if ipaddress.ip_address(bound[0]).is_unspecified else host
        address = f"http://{f'[{shown}]' if ':' in shown else shown}:{bound[1]}/?token={token}"
        for line in shelf.refused:
            _log.warning("%s", line)
        if not (shelf.runs or shelf.corpora or shelf.curations):
            _log.warning("there is no run, corpus or curation there yet.")
        (on_start or _log.info)(address)
        threading.Thread(target=answers.prepare, daemon=True).start()
        if browser and _has_display():
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 1}
        uvicorn.Server(uvicorn.Config(app, lifespan="off", **options)).run([listener])


def _has_display() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    names = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
    return os.uname().sysname != "Linux" or any(map(os.environ.get, names))


def _listening(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port is None:
        with suppress(OSError):
            return socket.create_server((host, _USUAL_PORT), family=family)
    require_whole(0, port=port or 0)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"the viewer cannot listen on {host}, port {port or 0} ({error}). Give another --port "
            "or --host."
        ) from None


def _is_own(header: str, host: str, listener: socket.socket) -> bool:
    """A foreign name is a web page that has pointed its own name here. A tunnel has any port."""
    with suppress(ValueError):
        name = urlsplit(f"//{header}").hostname or ""
        if "@" in header or "/" in header:
            return False
        if name in ("localhost", "127.0.0.1", "::1", host.lower()):
            return True
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
    return False


def _app(answers: Answers, token: str, host: str, listener: socket.socket) -> Any:
    import_extra("starlette", "view")
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    static: dict[str, Any] = {path.name: path for path in _PAGE.iterdir()}
    static["plotly.js"] = files(import_extra("plotly", "view")) / "package_data" / "plotly.min.js"

    def respond(request: Any) -> Any:
        query, name = dict(request.query_params), request.path_params["name"] or "index.html"
        if not _is_own(request.headers.get("host", ""), host, listener):
            return Response("This viewer has another host name.", 403, _HEADERS, "text/plain")
        if not secrets.compare_digest(query.pop("token", "").encode(), token.encode()):
            text = "Open the whole address that `tokenmill view` printed, with its token."
            return Response(text, 403, _HEADERS, "text/plain")
        if name in static:
            content = static[name].read_bytes()
            if name == "index.html":
                content = content.replace(b"TOKEN", token.encode())
            kept = {"Cache-Control": "private, max-age=86400"} if name == "plotly.js" else {}
            return Response(content, 200, _HEADERS | kept, _TYPES[Path(name).suffix])
        status, found = _answer(answers, name, query)
        return Response(found, status, _HEADERS, "application/json")

    return Starlette(routes=[Route("/{name:path}", respond, methods=["GET"])])


def _answer(answers: Answers, name: str, query: dict[str, str]) -> tuple[int, str]:
    def failure(status: int, message: str) -> tuple[int, str]:
        return status, json.dumps({"error": message})

    folder, _, name = name.partition("/")
    if folder != "api" or name not in QUESTIONS:
        return failure(404, "There is no such page.")
    signature = inspect.signature(method := getattr(answers, name))
    try:
        given = {k: _PARSERS[signature.parameters[k].annotation](x) for k, x in query.items()}
        signature.bind(**given)
    except (KeyError, ValueError, TypeError):
        return failure(
            400, f"This address is incomplete. It takes {', '.join(signature.parameters)}."
        )
    try:
        return 200, json.dumps(method(**given), allow_nan=False, separators=(",", ":"))
    except TokenmillError as error:
        return failure(422, str(error))
    except OSError as error:
        return failure(422, explain(error))
    except Exception as error:  # One damaged file must not take the other views with it.
        _log.warning("%s failed: %r", name, error)
        return failure(500, f"This could not be read ({type(error).__name__}: {error}).")
