"""Runs the code blocks of a page of the manual, in order, as a reader would.

A `sh` block runs in bash and must succeed. A `python` block whose first line is `# NAME.py` is
saved under that name; any other runs as a script. Blocks of other languages are only shown.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_page(page, folder, smaller=None):
    """What each block that ran printed, stdout and stderr together.

    `smaller` maps texts of the page to what takes their place, such as fewer steps.
    """
    text, outputs = (ROOT / page).read_text(), []
    for old, new in (smaller or {}).items():
        assert old in text, f"{page} no longer has {old!r}"
        text = text.replace(old, new)
    for language, code in BLOCK.findall(text):
        if language == "python" and (saved := re.match(r"# (\w+\.py)\n", code)):
            Path(folder, saved[1]).write_text(code)
        elif language == "python":
            outputs.append(run_block([sys.executable, "-c", code], folder))
        else:
            outputs.append(run_block(["bash", "-e", "-o", "pipefail", "-c", code], folder))
    assert outputs, f"{page} has nothing to run"
    return outputs


def run_block(command, folder):
    """This environment's programs come first on the PATH. Background jobs end with the block."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = Path(folder, ".block.log")
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        code = process.wait()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert code == 0, f"{command[-1]}\n{log.read_text()}"
    return log.read_text()
