"""The names that a release documented still take the arguments that they took.

`released/` has each release's names, with their positional parameters and, after a star, their
keywords. `python -m tests.project.test_released_names` writes this version's.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import advmimo
from tests.project.test_docstrings import is_ours, methods, public_names

FOLDER = Path(__file__).parent / "released"


def parameters_of(value):
    if not is_ours(value.__init__ if inspect.isclass(value) else value) or not callable(value):
        return ""
    taken = inspect.signature(value).parameters.values()
    placed = [each.name for each in taken if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = [each.name for each in taken if each.kind is each.KEYWORD_ONLY]
    return " ".join([*placed, "*", *named] if named else placed)


def present_names():
    for module, name in public_names():
        value = getattr(module, name)
        yield f"{module.__name__}:{name}", parameters_of(value)
        for member in methods(value) if inspect.isclass(value) else ():
            yield f"{module.__name__}:{name}.{member}", parameters_of(getattr(value, member))


@pytest.mark.parametrize("release", sorted(FOLDER.glob("*.json")), ids=lambda file: file.stem)
def test_released_names_take_their_arguments(release):
    for name, parameters in json.loads(release.read_text()).items():
        found = pkgutil.resolve_name(name)
        if parameters:
            placed, _, named = (part.split() for part in parameters.partition("*"))
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(placed)] == placed, name
            signature.bind(*placed, **dict.fromkeys(named))


if __name__ == "__main__":
    with (FOLDER / f"{advmimo.__version__}.json").open("x") as file:
        print(json.dumps(dict(present_names()), indent=0), file=file)
