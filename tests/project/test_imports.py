"""The shape of the package. Imports for types only, and those inside functions, count too."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def imports_of(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


@pytest.fixture(scope="module")
def imports():
    return imports_of("advmimo", "advmimo_cli")


def test_no_modules_import_each_other_in_a_circle(imports):
    TopologicalSorter(imports).prepare()


def test_no_module_imports_the_package_that_it_lies_in(imports):
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert not [(module, other) for module, other in pairs if module.startswith(f"{other}.")]


def test_few_modules_lie_loose_at_the_top(imports):
    packages = {module.rpartition(".")[0] for module in imports}
    loose = {module for module in imports if module.rpartition(".")[0] == "advmimo"} - packages
    assert len([*loose, "__init__"]) <= 9, sorted(loose)


def test_circle_through_a_type_and_a_function_is_seen(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("if TYPE_CHECKING:\n    from circular.b import B\n")
    (package / "b.py").write_text("def f():\n    from circular import a\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CycleError):
        TopologicalSorter(imports_of("circular")).prepare()
