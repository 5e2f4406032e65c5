"""A page as Chromium lays it out."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from html import escape, unescape
from pathlib import Path
from types import SimpleNamespace

import pytest

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(not BROWSER, reason="Chromium is not on the PATH")
PHONE = (390, 700)

# A headless window cannot be as narrow as a phone, and a frame can.
FRAMED = """<iframe style="border: 0" width={} height={} srcdoc="{}"></iframe><script>onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)]
  const texts = selector => all(selector).map(one => one.textContent)
  const found = {{ heading: texts("h1")[0], visible: page.body.innerText, good: texts(".good"), commands: texts("pre"),
    first_screen: all("h1, h3, .alert, dd").filter(one => one.getBoundingClientRect().top < frames[0].innerHeight)
      .map(one => one.innerText).join(" "),
    tasks: all("section").map(one => one.id), marks: texts("mark"),
    links: all("a").map(one => one.getAttribute("href")),
    intruders: all("script, img").length }}
  all("details").forEach(one => one.open = true)
  found.opened = page.body.innerText
  found.sideways = page.documentElement.scrollWidth > frames[0].innerWidth
  document.body.dataset.found = JSON.stringify(found) }}</script>"""


def browse(page, profile, *flags):
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", f"--user-data-dir={profile}"]
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, "--headless", *quiet, *root, *flags, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def on_a_phone(html):
    """No page may scroll sideways, or run what a user wrote. With PAGES_TO set, it is kept there to be looked at."""
    if folder := os.environ.get("PAGES_TO"):
        Path(folder, f"{len(list(Path(folder).glob('*.html'))):02}.html").write_text(html)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "page.html")
        unguarded = re.sub("<meta http-equiv[^>]*>", "", html)
        page.write_text('<meta charset="utf-8">' + FRAMED.format(*PHONE, escape(unguarded)))
        dom = browse(page, Path(folder, "profile"), "--dump-dom")
    found = SimpleNamespace(**json.loads(unescape(re.search('data-found="([^"]*)"', dom)[1])))
    assert (found.sideways, found.intruders) == (False, 0)
    return found
