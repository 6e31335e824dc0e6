"""Fail if a page of the built site, or the README, links to a file or an anchor that is not there."""

import re
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str] = set()
        self.links: set[str] = set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.ids |= {value for name, value in attrs if value and name == "id"}
        self.links |= {value for name, value in attrs if value and name in ("href", "src")}


page = cache(Page)


def broken(link: str, source: Path, site: Path) -> bool:
    url = urlsplit(link)
    if url.scheme or url.netloc:
        return False
    base = site if url.path.startswith("/") else source.parent
    target = (base / unquote(url.path).lstrip("/")).resolve() if url.path else source
    if not target.exists():
        return True
    return bool(url.fragment) and target.suffix == ".html" and unquote(url.fragment) not in page(target).ids


if __name__ == "__main__":
    site, readme = Path("_docs").resolve(), Path("README.md").resolve()
    links = [(link, path) for path in site.rglob("*.html") for link in page(path).links]
    assert links, "_docs/ has no pages. Run nbdev-docs first."
    links += [(link, readme) for link in re.findall(r"\]\((.*?)\)", readme.read_text(encoding="utf-8"))]
    failures = sorted(f"{path.relative_to(site.parent)}: {link}" for link, path in links if broken(link, path, site))
    print(*failures, f"{len(failures)} of {len(links)} links are broken.", sep="\n")
    sys.exit(bool(failures))
