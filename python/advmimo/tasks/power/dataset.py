"""Simulated drops with their optimal powers, and their file format."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from advmimo.errors import InputError, choose
from advmimo.io.container import Format
from advmimo.io.files import PathLike
from advmimo.tasks.power.gains import Gains
from advmimo.tasks.power.settings import PRECODERS, System

FORMAT = Format("power dataset", 1)


@dataclass(frozen=True)
class Dataset:
    """Simulated drops with their optimal powers, from `simulate` or `load_dataset`.

    They are the first drops of the sequence that `system`, `seed` and `realisations` define, and
    `len(dataset)` is their number.
    """

    system: System
    """The numbers of cells, users and antennas."""
    seed: int
    """The seed of the positions and the fading."""
    realisations: int
    """The number of draws of the fading that each drop's gains were averaged over."""
    tensors: dict[str, Tensor]
    """The arrays by name, as they are stored; each has a row for each drop."""

    def __len__(self) -> int:
        return len(self.positions_m)

    @property
    def positions_m(self) -> Tensor:
        """`[n, cell, ue, xy]`, float64: where the users are, in metres."""
        return self.tensors["positions_m"]

    @property
    def has_gains(self) -> bool:
        """Whether it holds the channel gains too, which spectral efficiency needs."""
        return "signal_mr" in self.tensors

    def powers_mw(self, precoder: str) -> Tensor:
        """Gives the optimal powers, which are a network's targets.

        Args:
            precoder: mr or mmmse.

        Returns:
            `[n, cell, ue]` in mW, float32.
        """
        return self.tensors[f"powers_mw_{choose('precoder', precoder, PRECODERS)}"]

    def gains(self, precoder: str) -> Gains:
        """Gives the average channel gains of the drops.

        Args:
            precoder: mr or mmmse.

        Returns:
            The `Gains` in float32, for `sinr` and `spectral_efficiency`.

        Raises:
            InputError: The drops were simulated without `keep_gains`.
        """
        if not self.has_gains:
            raise InputError("this dataset holds no gains; simulate it with --keep-gains")
        precoder = choose("precoder", precoder, PRECODERS)
        return Gains(*(self.tensors[f"{name}_{precoder}"] for name in Gains._fields))

    def select(self, rows: slice) -> "Dataset":
        """Takes some of the drops.

        Args:
            rows: A slice of them.

        Returns:
            A dataset of those drops, which shares their memory.
        """
        return replace(self, tensors={name: value[rows] for name, value in self.tensors.items()})

    def header(self) -> dict[str, object]:
        """Says how the drops were made.

        Returns:
            The `system`, `seed` and `realisations`, as the file's header holds them.
        """
        return {"system": asdict(self.system), "seed": self.seed, "realisations": self.realisations}

    def save(self, path: PathLike) -> None:
        """Writes the dataset, for `load_dataset` or `--data`.

        Args:
            path: The `.safetensors` file to write.
        """
        FORMAT.write(path, self.header(), self.tensors)


def concatenate(parts: Sequence[Dataset]) -> Dataset:
    tensors = {name: torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors}
    return replace(parts[0], tensors=tensors)


def load_dataset(path: PathLike) -> Dataset:
    """Reads a dataset that `simulate` or `Dataset.save` wrote.

    Args:
        path: A `.safetensors` file.

    Returns:
        The drops with their optimal powers, and their gains if those were kept.

    Raises:
        InputError: The file is no such dataset, or an array has a wrong shape or value.
    """
    with FORMAT.read(path) as (header, tensors):
        system = System(**header["system"])
        dataset = Dataset(system, header["seed"], header["realisations"], tensors)
        users = (system.cells, system.users)
        row_shapes: dict[str, tuple[int, ...]] = {"powers_mw": users}
        if dataset.has_gains:
            row_shapes |= {"signal": users, "interference": users * 2}
        expected: dict[str, tuple[int, ...]] = {"positions_m": (*users, 2)}
        expected |= {f"{name}_{p}": shape for name, shape in row_shapes.items() for p in PRECODERS}
        for name, shape in expected.items():
            if tensors[name].shape != (len(dataset), *shape) or not len(dataset):
                raise InputError(f"{name} has the wrong shape, {list(tensors[name].shape)}")
            valid = tensors[name].isfinite() & (tensors[name] >= 0)
            if not valid.all():
                drop = int(valid.logical_not().nonzero()[0, 0])
                raise InputError(f"{name} is negative or not finite in drop {drop}")
        return dataset
