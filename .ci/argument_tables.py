"""nbdev's renderer for the API pages: arguments that have comments are shown as a table."""

import re
from dataclasses import is_dataclass
from inspect import Parameter, Signature, formatannotation

from fastcore.docments import docments
from nbdev.showdoc import BasicMarkdownRenderer

import outheads

# Long words may break, so that the table fits a phone.
TABLE = """

::: {{style="word-break: break-word"}}
| Argument | Description |
|----|------|
{rows}
:::
"""


def short(text: str) -> str:
    "`text` without the paths of modules, so that `torch.nn.Module` becomes `Module`."
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Za-z])", "", text)


def row(name: str, comment: str, annotation: object) -> str:
    kind = "" if annotation is Parameter.empty else f"<br><small>`{short(formatannotation(annotation))}`</small>"
    comment = " ".join(comment.split())
    return f"| {name} | {comment}{kind} |"


class TableRenderer(BasicMarkdownRenderer):
    def _repr_markdown_(self) -> str:
        # A dataclass that a notebook defines has no source to read, but its exported copy has.
        source = getattr(outheads, self.nm, self.sym) if is_dataclass(self.sym) else self.sym
        comments = docments(source, args_kwargs=True) if self.sig else {}
        comments |= {name: each.metadata["help"] for name, each in getattr(self.sym, "options", {}).items()}
        if not any(comments.values()):
            return super()._repr_markdown_()
        arguments = [p for p in self.sig.parameters.values() if p.name != "self"]
        rows = [row(f"`{p.name}`", comments.get(p.name) or "", p.annotation) for p in arguments]
        if comments.get("return"):
            rows.append(row("Returns", comments["return"], self.sig.return_annotation))
        untyped = Signature([p.replace(annotation=Parameter.empty) for p in arguments])
        self.dm = f"{self.nm}{untyped}"  # what nbdev prints as the signature
        self.docs = self.docs.partition("\n\n- `")[0]  # the options are in the table
        return super()._repr_markdown_() + TABLE.format(rows="\n".join(rows))
