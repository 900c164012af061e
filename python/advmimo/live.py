"""Arrays and modules in the places of a run that otherwise name files. Free of torch."""

from typing import Any, Self

_OPENING = "<in memory: "


class Live(str):
    """An object of the user's. As text it describes that object, which is all that JSON, a
    command line and a checkpoint record of it. It equals only one that holds the same object."""

    value: Any

    @classmethod
    def of(cls, value: Any, description: str) -> Self:
        live = cls(f"{_OPENING}{description}>")
        live.value = value
        return live

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.value is self.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return id(self.value)

    def __deepcopy__(self, memo: object) -> Self:
        """`dataclasses.asdict` must not copy gigabytes."""
        return self


def has_array(value: object) -> bool:
    """Whether it is, or lists, an array of NumPy, torch or pandas."""
    return any(map(_is_array, value if isinstance(value, list | tuple) else [value]))


def as_source(given: Any) -> Any:
    """An array, or a list of its values, as `Live`; a file's name as it is."""
    if _is_array(given):
        kind = str(getattr(given, "dtype", "table")).removeprefix("torch.")
        return Live.of(given, f"{kind}{list(given.shape)}")
    return Live.of(given, f"list[{len(given)}]") if isinstance(given, list | tuple) else given


def value_of(source: object) -> Any:
    return source.value if isinstance(source, Live) else source


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and bool(getattr(value, "shape", ()))


def as_text(value: Any) -> Any:
    """`value`, a setting or a dict of them, with no object behind any `Live` in it."""
    if isinstance(value, dict):
        return {key: as_text(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_text, value))
    return str(value) if isinstance(value, Live) else value


def was_live(text: object) -> bool:
    """Whether a stored setting is, or lists, the text that is left of a `Live`."""
    texts = text if isinstance(text, list | tuple) else [text]
    return any(type(each) is str and each.startswith(_OPENING) for each in texts)
