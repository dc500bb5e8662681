"""The public names and arguments are those in public_api.txt, so that a change shows in review.

`python tests/project/test_public_api.py` prints the lines for the code as it is.
"""

import inspect
import re
from dataclasses import fields

from support import ROOT

import stoker
from stoker._loader.stats import Stats

_KINDS = {"KEYWORD_ONLY": "keyword", "VAR_KEYWORD": "options", "VAR_POSITIONAL": "more"}


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield from (
            public(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]
        )


def arguments(name, function):
    try:
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
    except ValueError:
        return
    for place, parameter in enumerate(parameters):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({_KINDS.get(parameter.kind.name, place)}: {parameter.name}{default})"


def members(name, kind):
    """Of the classes that users make or get, only these have members that are promised."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("stoker")]
    for member, value in (item for base in own for item in vars(base).items()):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            yield from arguments(f"{name}.{member}", value) if inspect.isfunction(value) else ()


def surface():
    for name, value in public(stoker):
        yield name
        yield from arguments(name, value) if callable(value) and value is not stoker.Source else ()
        if value in (stoker.Loader, stoker.Source, stoker.sources.ConvnetBatches):
            yield from members(name, value)
    yield from (f"stats().{field.name}" for field in fields(Stats))
    yield from members("stats()", Stats)


def test_the_surface_is_the_pinned_one():
    assert set(surface()) == set((ROOT / "tests/public_api.txt").read_text().splitlines())


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = ", ".join(re.findall(r"members: \[(.*)\]", reference)).split(", ")
    modules = re.findall(r"::: stoker\.(\w+)\n +options: {members: true", reference)
    assert sorted(listed + modules) == sorted(stoker.__all__)


def test_every_public_name_has_a_docstring_of_its_own():
    docs = {name: value.__doc__ for name, value in public(stoker) if callable(value)}
    # A dataclass with no docstring gets its signature as one.
    assert [name for name, doc in docs.items() if not doc or re.match(r"\w+\(", doc)] == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
