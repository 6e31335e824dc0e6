"""Copy the repository's URL from settings.ini into the Colab badges and the walkthrough's install cell."""

import json
import re
from configparser import ConfigParser
from pathlib import Path

ROOT, WALKTHROUGH = Path(__file__).parents[1], "nbs/tutorials/00_walkthrough.ipynb"


def badge(url: str) -> str:
    if not url:
        return ""
    if not (found := re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+?)(\.git)?/?", url)):
        raise SystemExit(f"repository in settings.ini is {url!r}. Colab needs https://github.com/OWNER/NAME.")
    target = f"https://colab.research.google.com/github/{found[1]}/blob/main/{WALKTHROUGH}"
    return f"\n\n[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({target})"


def fill_in(root: Path) -> None:
    (settings := ConfigParser()).read(root / "settings.ini", encoding="utf-8")
    url = settings["project"]["repository"]
    for path in (root / WALKTHROUGH, root / "nbs/index.ipynb"):
        notebook = json.loads(path.read_text(encoding="utf-8"))
        for cell in notebook["cells"]:
            source = re.sub(r"(?s)^<!-- badge -->.*", f"<!-- badge -->{badge(url)}", "".join(cell["source"]))
            cell["source"] = re.sub(r"(?m)^REPOSITORY = .*", f'REPOSITORY = "{url}"', source).splitlines(True)
        path.write_text(json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    fill_in(ROOT)
