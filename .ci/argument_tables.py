"""nbdev's renderer for the API pages: a signature that wraps, a table of the arguments, and examples as code."""

import inspect
import re
from dataclasses import is_dataclass
from inspect import Parameter

from fastcore.docments import docments
from nbdev.showdoc import BasicMarkdownRenderer

# Long words may break, so that the table fits a phone.
TABLE = """::: {{style="word-break: break-word"}}
| {heading} | Description |
|----|------|
{rows}
:::"""
ENTRY = re.compile(r"^    (\*{0,2}\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def short(text: str) -> str:
    "`text` without the paths of modules, so that `torch.nn.Module` becomes `Module`."
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z_])", "", text)


def table(heading: str, entries: dict[str, str]) -> str:
    rows = ["| `{}` | {} |".format(name, " ".join(text.split()).replace("|", r"\|")) for name, text in entries.items()]
    return TABLE.format(heading=heading, rows="\n".join(rows))


def paragraph(text: str) -> str:
    "One paragraph of a docstring in Google's style, as Markdown."
    heading, _, body = text.partition(":\n")
    if text.startswith(">>>"):
        return f"```python\n{text}\n```"
    if heading == "Returns":
        return f"**Returns:** {' '.join(body.split())}"
    if "\n" not in heading and ENTRY.match(body):
        return table("Argument" if heading == "Args" else heading, dict(ENTRY.findall(body)))
    return text


def comments(value: object) -> dict[str, str]:
    "The comments beside the arguments of an internal function."
    is_function = inspect.isfunction(value) or (inspect.isclass(value) and not is_dataclass(value))
    return {name: text for name, text in docments(value).items() if text} if is_function else {}


class TableRenderer(BasicMarkdownRenderer):
    def signature(self) -> str:
        "With the types, unless there are so many arguments that those would bury the names."
        signature = self.sig or inspect.Signature()
        arguments = [each for each in signature.parameters.values() if each.name != "self"]
        if len(arguments) > 6:
            arguments = [each.replace(annotation=Parameter.empty) for each in arguments]
        if inspect.isclass(self.sym):
            return f"class {self.nm}{short(str(inspect.Signature(arguments)))}"
        return f"def {self.nm}{short(str(signature.replace(parameters=arguments)))}"

    def _repr_markdown_(self) -> str:
        docstring = inspect.cleandoc(self.sym.__doc__ or "")
        is_generated = docstring.startswith(f"{self.nm}(")  # as for a dataclass without one
        parts = [] if is_generated else [paragraph(each) for each in docstring.split("\n\n")]
        if commented := comments(self.sym):
            parts.append(table("Argument", commented))
        heading = f"{'#' * self.title_level} {self.nm}"
        return "\n\n".join(["---", heading, f"```python\n{self.signature()}\n```", *parts])
