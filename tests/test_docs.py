"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ray_cluster import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)


def script_of(page):
    """The page's ```python blocks, each on the lines that it has there."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block[2] == "python":
            gap = text.count("\n", 0, block.start(3)) - script.count("\n")
            script += "\n" * gap + textwrap.dedent(block[3])
    return script


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs_in_order(page, tmp_path, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the cloud metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (tmp_path / "page.py").write_text(script_of(page))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | SETTINGS | {"HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, f"page.py has the line numbers of {page.name}\n{done.stderr}"


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
