"""Extracts the examples of the manual's pages."""

import re

from harness import ROOT


def read_examples(page_name):
    page = (ROOT / "man" / page_name).read_text()
    return [
        block.replace(r"\-", "-").replace(r"\e", "\\").replace(r"\&", "")
        for block in re.findall(r"(?s)\.Bd -literal.*?\n(.*?)\.Ed\n", page)
    ]
