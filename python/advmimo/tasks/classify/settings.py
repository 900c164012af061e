"""The task's settings. Free of torch, so that `--help` is quick."""

from dataclasses import dataclass

from advmimo.errors import InputError, check_count
from advmimo.settings import setting
from advmimo.tasks.supervised.settings import DataSettings

MOST_CLASSES = 2**16
MOST_K = 20
BY_CLASS = "class"


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """The options of the classify task."""

    data: list[str] | None = setting(
        None,
        "Inputs, then labels: each FILE, FILE:NAME or FILE:COLUMNS.",
        binding=False,
        data=True,
        several=True,
    )
    classes: str | None = setting(
        None,
        "The classes' names in the order of the outputs, such as BPSK,QPSK; or their number.",
        binding=False,
    )
    first_label: int | None = setting(
        None, "The whole number that labels the first output: usually 0 or 1.", binding=False
    )
    top_k: int = setting(3, "Also give the top-k accuracy for this k.", stored=False, scoring=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("top_k", self.top_k, least=2, most=MOST_K)
        if self.classes is not None and not isinstance(self.classes, str):
            listed = self.classes if isinstance(self.classes, list | tuple) else [self.classes]
            object.__setattr__(self, "classes", ",".join(map(str, listed)))
        if (count := self.class_count) is not None:
            check_count("the number of --classes", count, least=2, most=MOST_CLASSES)
        if (names := self.class_list) and len(set(names) - {""}) < len(names):
            raise InputError("--classes must name each class once")

    @property
    def further_columns(self) -> list[str]:
        """The sources that are read beside the data. `by="class"` needs none."""
        return [each for each in super().further_columns if each != BY_CLASS]

    @property
    def class_list(self) -> list[str] | None:
        """The classes' names, if `classes` gives them."""
        if self.classes is None or self.classes.isdecimal():
            return None
        return [name.strip() for name in self.classes.split(",")]

    @property
    def class_count(self) -> int | None:
        """The number of classes, if `classes` gives it or their names."""
        if self.classes is None:
            return None
        return len(names) if (names := self.class_list) else int(self.classes)
