"""A real browser: Chromium, driven by Playwright. `python tests/browser.py` installs Debian's."""

import os
import shutil
import subprocess


def chromium():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    return os.environ.get("TOKENMILL_TEST_BROWSER") or next(filter(None, found), None)


def launch(playwright):
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    return playwright.chromium.launch(executable_path=chromium(), args=quiet)


if __name__ == "__main__" and not chromium():
    if not shutil.which("apt-get") or os.geteuid():
        raise SystemExit(
            "Install Chromium, or name a browser of its kind in TOKENMILL_TEST_BROWSER."
        )
    env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    for words in (
        ["update"],
        ["install", "--no-install-recommends", "chromium", "fonts-dejavu-core"],
    ):
        subprocess.run(["apt-get", "-qq", "--yes", *words], env=env, check=True, stdout=-3)
