"""The docs' links lead somewhere, and the paths that the docs and the source mention exist."""

import re
from collections import Counter

import pytest

from support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PACKAGES = [ROOT / "engine/outrigger", ROOT / "data_tools/outrigger_data"]
FOLDERS = ["benchmarks", "data_tools", "docs", "ds_configs", "engine", "launch", "tests"]
SOURCES = [ROOT / "Makefile", ROOT / "pyproject.toml"] + [
    file
    for folder in FOLDERS
    for file in sorted((ROOT / folder).rglob("*"))
    if file.suffix in (".py", ".yaml", ".sbatch") and ROOT / "tests/stored" not in file.parents
]

INNER_FOLDERS = [one.name for package in PACKAGES for one in package.iterdir() if one.is_dir()]
BENCHMARK = re.compile(r"-m (benchmarks(?:\.[a-z_0-9]+)+)(?![\w.])")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def links(page):
    """Yield the file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {file for file, _ in links(readme)}
    assert not [page for page in others if page.resolve() not in linked]


def mentioned_paths(file):
    """A path ends in a file's suffix, or in "/`". On a page it may start inside a package."""
    text, starts = file.read_text("utf-8"), FOLDERS + (INNER_FOLDERS if file in PAGES else [])
    end = r"(?:[\w-]+\.(?:py|md|yaml|sbatch|example)\b|(?=`))"
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(starts)})/(?:[\w-]+/)*{end}", text)
    return paths + [f"{module.replace('.', '/')}.py" for module in BENCHMARK.findall(text)]


def test_every_mentioned_path_exists():
    missing = [
        f"{file.relative_to(ROOT)}: {path}"
        for file in PAGES + SOURCES
        for path in mentioned_paths(file)
        if not any((base / path).exists() for base in (ROOT, *PACKAGES))
    ]
    assert not missing
