"""`help()` on each public name gives its arguments, its result and an example that runs as it stands."""

import doctest
import inspect
import re

import pytest
from fastai.callback.core import Callback

import outheads

NAMES = [name for name in outheads.__all__ if callable(getattr(outheads, name))]


@pytest.mark.parametrize("name", NAMES)
def test_the_docstring_is_complete_and_its_example_runs(name):
    value = getattr(outheads, name)
    text = inspect.getdoc(value)
    arguments = [each for each in inspect.signature(value).parameters.values() if each.kind != each.VAR_KEYWORD]
    is_inherited = inspect.isclass(value) and value.__init__ is Callback.__init__  # fastai's, with one for each event
    if name != "Study" and not is_inherited:  # users get a study from `choose`, `compare` or `Study.open`
        assert [each.name for each in arguments if not re.search(rf"^    \*?{each.name}: ", text, re.M)] == []
    assert inspect.isclass(value) or "\nReturns:\n" in text

    example = doctest.DocTestParser().get_doctest(text, {name: value}, name, None, None)
    report = []
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(
        example, out=report.append
    )
    assert any(doctest.SKIP not in each.options for each in example.examples), "it has no example that runs"
    assert not result.failed, "".join(report)
