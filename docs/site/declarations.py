"""A Griffe extension that shows each public name as it is called, and a class's fields in one list.

Griffe reads only the source, so it sees neither the value of a default such as `PGD.steps`, nor
the help that `option` and `setting` declare. Those come from the imported object.
"""

import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator

import griffe

ARGUMENTS = griffe.DocstringSectionKind.parameters
LISTS = (ARGUMENTS, griffe.DocstringSectionKind.attributes)
PLAIN = int | float | str | tuple | None


class Declarations(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        # Griffe takes `>>>` for code only under the plural.
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        listed = []
        for path, source in {each.path: each for each in _exported(pkg)}.items():
            imported = pkgutil.resolve_name(path)
            if source.is_attribute:
                source.value = repr(imported)
                continue
            if source.is_function:
                _show_defaults(source.parameters, imported)
                continue
            for name, member in source.members.items():
                member.docstring = _docstring(source, name)
            if dataclasses.is_dataclass(imported) or issubclass(imported, tuple):
                _list_fields(source, imported)
            listed += [
                each for name in _list_attributes(source) for each in _definitions(source, name)
            ]
        # A member with no docstring gets no entry of its own. Subclasses needed them until here.
        for member in listed:
            member.docstring = None


def _exported(module: griffe.Module) -> Iterator[griffe.Object]:
    """The classes, the functions and the described constants of each `__all__`."""
    for name in module.exports or ():
        member = module.members[name]
        if member.is_class or member.is_function or (member.is_attribute and member.docstring):
            yield member.final_target if member.is_alias else member
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from _exported(member)


def _definitions(cls: griffe.Class, name: str) -> list[griffe.Object]:
    """Of a member, from `cls` up through its bases."""
    return [base.members[name] for base in [cls, *cls.mro()] if name in base.members]


def _docstring(cls: griffe.Class, name: str) -> griffe.Docstring | None:
    return next((each.docstring for each in _definitions(cls, name) if each.docstring), None)


def _show_defaults(parameters: griffe.Parameters, imported: object) -> None:
    fields = getattr(imported, "__dataclass_fields__", {})
    for name, declared in inspect.signature(imported).parameters.items():
        if name in fields and fields[name].default_factory is not dataclasses.MISSING:
            parameters[name].default = repr(fields[name].default_factory())
        elif isinstance(declared.default, PLAIN):
            parameters[name].default = repr(declared.default)
        elif name in fields and declared.default is declared.empty:
            parameters[name].default = None


def _list_fields(cls: griffe.Class, imported: type) -> None:
    """Gives a dataclass or a named tuple its signature, and a list of its fields."""
    parameters = griffe.Parameters()
    for name, declared in inspect.signature(imported).parameters.items():
        field, kind = _definitions(cls, name)[0], griffe.ParameterKind[declared.kind.name.lower()]
        parameters.add(
            griffe.Parameter(name, annotation=field.annotation, kind=kind, default=field.value)
        )
    _show_defaults(parameters, imported)
    cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))

    sections, described = cls.docstring.parsed, _described(cls)
    entries = [_entry(cls, imported, each) for each in parameters if each.name not in described]
    if arguments := next((part for part in sections if part.kind is ARGUMENTS), None):
        arguments.value += entries
    elif entries:
        sections.insert(1, griffe.DocstringSectionParameters(entries, title="Fields:"))


def _list_attributes(cls: griffe.Class) -> list[str]:
    """Lists the attributes and properties that are not described yet; returns the names of all."""
    names = [name for name, each in cls.all_members.items() if each.is_attribute and name[0] != "_"]
    described = _described(cls)
    entries = [
        griffe.DocstringAttribute(name, annotation=cls[name].annotation, description=text.value)
        for name in names
        if name not in described and (text := _docstring(cls, name))
    ]
    if entries:
        cls.docstring.parsed.append(griffe.DocstringSectionAttributes(entries))
    return names


def _described(cls: griffe.Class) -> set[str]:
    return {each.name for part in cls.docstring.parsed if part.kind in LISTS for each in part.value}


def _entry(cls: griffe.Class, imported: type, field: griffe.Parameter) -> griffe.DocstringParameter:
    declared = getattr(imported, "__dataclass_fields__", {}).get(field.name)
    docstring = _docstring(cls, field.name)
    texts = [declared and declared.metadata.get("help"), docstring and docstring.value]
    return griffe.DocstringParameter(
        field.name,
        annotation=field.annotation,
        value=field.default,
        description=" ".join(filter(None, texts)),
    )
