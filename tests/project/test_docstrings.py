"""Every public name says what it takes and what it gives, and its examples run."""

import ast
import doctest
import functools
import importlib
import inspect
import itertools
import re
import sys
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path

import pytest
import torch

PACKAGES = (
    "attacks backends certify defenses errors experiments io objectives report results tasks "
    "tasks.beam tasks.classify tasks.power tasks.protocol tasks.regress threats training"
)
WITH_EXAMPLES = (
    "Joint FixedInputs pgd fgsm auto min_eps success_curve universal spsa SumAbove Margin "
    "upper_bound verify smoothed_bound Threat Through Baseband load_model save_checkpoint train "
    "AdversarialTraining Projection run_attacks run_certify evaluate parse_study SimpleTask "
    "PowerTask optimal_powers spectral_efficiency se_bounds BeamTask load_scenario "
    "coordinated_rate ClassifyTask RegressTask"
)
SPECIAL_METHODS = ("__call__", "__getitem__")
MODULES = [importlib.import_module(f"advmimo.{name}") for name in PACKAGES.split()]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").split(".")[0] in ("advmimo", "tests")


def is_public(name):
    return not name.startswith("_") or name in SPECIAL_METHODS


def section(text, *headings):
    """The indented lines under a heading of a Google-style docstring."""
    found = re.search(rf"^(?:{'|'.join(headings)}):\n((?: {{4}}.*\n?|\n)+)", text, re.MULTILINE)
    return found[1] if found else ""


def entries(text, heading):
    return set(re.findall(r"^ {4}\*{0,2}(\w+):\s+\S", section(text, heading), re.MULTILINE))


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


@functools.cache
def tree(module):
    return ast.parse(Path(sys.modules[module].__file__).read_bytes())


def definition(kind):
    """From the source, since a dataclass makes up a docstring and a field's is not kept."""
    nodes = (node for node in tree(kind.__module__).body if isinstance(node, ast.ClassDef))
    return next(node for node in nodes if node.name == kind.__name__)


def assignments(body):
    """Each name that is assigned or declared, and whether a string stands under it."""
    for node, after in itertools.pairwise([*body, None]):
        has_text = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
        if isinstance(node, ast.AnnAssign | ast.Assign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((each.id, has_text) for each in targets if isinstance(each, ast.Name))


def function_faults(function, text, may_be_short=False):
    """A short docstring has its arguments in backticks, and may begin with what it returns."""
    if not text:
        yield "has no docstring"
        return
    text, taken = inspect.cleandoc(text), parameters(function)
    named = entries(text, "Args")
    yield from (f"describes {name}, which it does not take" for name in sorted(named - taken))
    if may_be_short and not named:
        named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))
    yield from (f"does not describe {name}" for name in sorted(taken - named))
    says_result = section(text, "Returns", "Yields") or (
        may_be_short and text.startswith(("Returns", "Yields"))
    )
    if inspect.signature(function).return_annotation not in (None, "None") and not says_result:
        yield "does not say what it returns"


def methods(kind):
    """Each public method or property, with its own docstring or that of what it overrides."""
    found = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for name in (node.name for node in definition(base).body if type(node) is ast.FunctionDef):
            if is_public(name):
                member = getattr(vars(base)[name], "__func__", vars(base)[name])
                found[name] = member, member.__doc__ or found.get(name, (None, None))[1]
    return found


def class_faults(kind):
    own = ast.get_docstring(definition(kind))
    if not own:
        yield "has no docstring"
    taken = parameters(kind.__init__) if is_ours(kind.__init__) else set()
    wanted, described = set(taken), set()
    for base in filter(is_ours, kind.__mro__):
        text = ast.get_docstring(definition(base)) or ""
        described |= entries(text, "Args") | entries(text, "Attributes")
        for name, has_text in assignments(definition(base).body):
            wanted.add(name)
            described |= {name} if has_text else set()
    if is_dataclass(kind):
        described |= {each.name for each in fields(kind) if each.metadata.get("help")}
    for name in sorted(filter(is_public, wanted - described - methods(kind).keys())):
        yield f"does not describe {name}"
    for name in sorted(entries(own or "", "Args") - wanted):
        yield f"describes {name}, which it does not take"
    for name, (member, text) in methods(kind).items():
        if inspect.isfunction(member):
            yield from (f"{name} {fault}" for fault in function_faults(member, text, True))
        elif not text:
            yield f"{name} has no docstring"


def faults(module, name):
    value = getattr(module, name)
    if inspect.ismodule(value):
        return [] if value.__doc__ else ["has no docstring"]
    if inspect.isclass(value):
        return list(class_faults(value))
    if inspect.isfunction(inspect.unwrap(value)):
        return list(function_faults(value, value.__doc__))
    imports = (node for node in ast.walk(tree(module.__name__)) if type(node) is ast.ImportFrom)
    homes = {each.name: node.module for node in imports for each in node.names}
    is_described = dict(assignments(tree(homes.get(name, module.__name__)).body))[name]
    return [] if is_described else ["has no string under it"]


def public_names():
    """Once each, though `advmimo` has some of its packages' names too."""
    found = {}
    for module in [importlib.import_module("advmimo"), *MODULES]:
        for name in module.__all__:
            found[name, id(getattr(module, name))] = module, name
    return list(found.values())


def examples():
    texts = {module.__doc__: module.__name__ for module in MODULES}
    for module, name in public_names():
        value = getattr(module, name)
        if callable(value):
            texts.setdefault(value.__doc__, name)
        for member, (_, text) in methods(value).items() if inspect.isclass(value) else ():
            texts.setdefault(text, f"{name}.{member}")
    return {name: text for text, name in texts.items() if ">>>" in (text or "")}


EXAMPLES = examples()


def test_public_names_are_described():
    found = [f"{name}: {each}" for module, name in public_names() for each in faults(module, name)]
    assert not found, "\n".join(found)


def test_main_names_have_examples():
    assert set(WITH_EXAMPLES.split()) <= EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {}, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        outcome = runner.run(example, out=report.append)
    assert not outcome.failed, "".join(report)
    assert any(each.want for each in example.examples), "it shows no output to check"


@dataclass
class Careless:
    """A class with one fault of each kind.

    Args:
        gone: A field that it no longer has.
    """

    bare: int
    with_text: int
    """Described."""
    with_help: int = field(default=0, metadata={"help": "Described."})

    @property
    def silent(self): ...

    def short(self, x, rows) -> int:
        """Of `x`."""

    def stale(self, x) -> None:
        """Has had its argument renamed.

        Args:
            y: The old name.
        """


def test_faults_are_found():
    assert list(class_faults(Careless)) == [
        "does not describe bare",
        "describes gone, which it does not take",
        "silent has no docstring",
        "short does not describe rows",
        "short does not say what it returns",
        "stale describes y, which it does not take",
        "stale does not describe x",
    ]
