"""The manual's examples, and a place to follow them in."""

import re

from helpers import ROOT


def examples(page):
    """The language and the code of each Python or shell block."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def link_clone(folder):
    """A clone made of links, so that what is written in it stays out of the checkout."""
    folder.mkdir(exist_ok=True)
    for path in ROOT.iterdir():
        if path.is_file() or path.name in ("benchmarks", "checkpoints", "cli", "examples", "tools"):
            (folder / path.name).symlink_to(path)
    return folder
