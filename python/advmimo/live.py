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

    def __str__(self) -> str:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.value is self.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return id(self.value)

    def __deepcopy__(self, memo: object) -> Self:
        """`dataclasses.asdict` must not copy gigabytes."""
        return self


def is_array(value: object) -> bool:
    """NumPy's, torch's or pandas', with an axis or more."""
    return hasattr(value, "__array__") and bool(getattr(value, "shape", ()))


def live_array(array: Any) -> Live:
    kind = str(getattr(array, "dtype", "table")).removeprefix("torch.")
    return Live.of(array, f"{kind}{list(array.shape)}")


def as_sources(given: Any) -> Any:
    """A setting's file, or several, with each array among them made `Live`."""
    if type(given) in (list, tuple):
        return [live_array(each) if is_array(each) else each for each in given]
    return live_array(given) if is_array(given) else given


def as_text(value: Any) -> Any:
    """`value`, a setting or a dict of them, with no object behind any `Live` in it."""
    if isinstance(value, dict):
        return {key: as_text(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_text, value))
    return "".join(value) if isinstance(value, Live) else value


def was_live(text: object) -> bool:
    """Whether a stored setting is all that is left of a `Live`."""
    return type(text) is str and text.startswith(_OPENING)
