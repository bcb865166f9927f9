"""The manual's size, links and generated tables. `scripts/test-manual` runs its code blocks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_WORDS = 19_000
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_of(page):
    return [each for each in re.findall(r"\]\((.+?)\)", prose_of(page)) if "://" not in each]


def resolves(link, source, folder):
    """Say whether the file exists, and has a heading for the link's anchor as GitHub makes it."""
    path, _, anchor = link.partition("#")
    target = folder / path if path else source
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MOST_WORDS


@each_page
def test_a_pages_links_resolve(page):
    assert [link for link in links_of(page) if not resolves(link, page, page.parent)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}
    assert {*PAGES[1:]} - linked == set()


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    folders = [ROOT, ROOT / "service", ROOT / "service/scheduling"]
    names = re.findall(r"`([\w./-]+\.py|[a-z][\w./]+/)`", prose_of(page))
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []


def test_the_pages_that_the_code_names_exist():
    pattern = r"docs/[a-z/-]+\.md(#[a-z-]+)?"
    search = ["git", "grep", "--only-matching", "-hE", pattern, "--", ":!tests/release"]
    if not (ROOT / ".git").exists():
        pytest.skip("it needs a git checkout")
    links = subprocess.check_output(search, cwd=ROOT, text=True).split()
    assert [link for link in links if not resolves(link, None, ROOT)] == []


def test_the_generated_tables_are_current():
    check = [sys.executable, "scripts/reference.py", "--check"]
    result = subprocess.run(check, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_error_codes_that_requests_can_get_are_listed():
    pattern = r'(?:InvalidInput|NotFound|Conflict|Forbidden|Unavailable)Error\(\s*"(\w+)"'
    packages = [ROOT / "service" / name for name in ("api", "core", "scheduling", "runtime")]
    sources = [path.read_text() for package in packages for path in package.rglob("*.py")]
    raised = {code for source in sources for code in re.findall(pattern, source)}
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/reference/api.md").read_text())
    # These stop a server from starting, or are caught by a request's schema first.
    assert raised - {*listed} == {"invalid_keys_file", "invalid_workload"}
