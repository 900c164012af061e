"""Finding each layer's weights, in the two ways that Keras files them in HDF5."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import h5py

from advmimo.errors import InputError
from advmimo.graph.ops.base import Shape
from advmimo.io.hdf5 import declared_bytes, member, text_list_attribute
from advmimo.io.keras.description import Layer
from advmimo.io.limits import check_model_size, check_unpacked_size

_STATISTICS = ("moving_mean", "moving_variance", "mean", "variance")
# These serve only training, and come after a layer's other weights.
_UNUSED = ("count", "moving_stddev", "renorm_")
_NUMBERED = re.compile(r"(.+?)(?:_(\d{1,9}))?(?:_\d+)?$")
_WITH_UNUSED = ("BatchNormalization", "Normalization")


class Slot(NamedTuple):
    """One weight of a layer."""

    layer: Layer
    name: str
    """Keras's own, after the folder of the inner layer that has it, as in `cell/kernel`."""


Needs = Mapping[Layer, Mapping[str, Shape]]
"""The weights of each layer that has any, in Keras's order."""
Found = dict[Slot, h5py.Dataset]


class Store(ABC):
    def __init__(self, path: Path, is_paired: bool) -> None:
        self.path = path
        self.is_paired = is_paired
        """Whether the architecture is from another file, and so may be of another model."""

    def find(self, model: Layer, needs: Needs) -> Found:
        """Every weight, of the right shape and within the limits. None has been read yet."""
        found = self._find(model, needs)
        arrays = {array.name: array for array in found.values()}.values()
        check_model_size(parameters=sum(math.prod(array.shape) for array in arrays))
        check_unpacked_size(declared_bytes(arrays), self.path)
        for (layer, name), array in found.items():
            if array.shape != needs[layer][name]:
                shapes = f"{list(array.shape)}, not {list(needs[layer][name])}"
                raise self._misfit(f"the {name} of {layer} has shape {shapes}")
        return found

    def input_shape(self, model: Layer) -> Shape:
        """For a model that states none: the width that its first dense layer takes."""
        for folder, layer in model.parts.items():
            if layer.kind == "Dense":
                return (self._kernel(folder, layer).shape[0],)
        raise InputError("it does not state its input's shape; begin the model with a keras.Input")

    @abstractmethod
    def _find(self, model: Layer, needs: Needs) -> Found:
        """The array for each weight that is needed, whatever its shape."""

    @abstractmethod
    def _kernel(self, folder: str, layer: Layer) -> h5py.Dataset:
        """That of one of the model's own dense layers."""

    def _misfit(self, cause: str) -> InputError:
        return InputError("the weights are not those of the JSON: " * self.is_paired + cause)


class FolderStore(Store):
    """Of `.keras` and `.weights.h5`: a folder for each layer, with its weights numbered."""

    def __init__(self, open_file: Callable[[], h5py.File], path: Path, is_paired: bool) -> None:
        super().__init__(path, is_paired)
        self._open_file = open_file

    @cached_property
    def _folders(self) -> dict[str, list[h5py.Dataset]]:
        file, names = self._open_file(), list[str]()
        file.visit(names.append)
        folders = {}
        for name in names:
            # Keras 2 has another separator on Windows, and other names for its inner layers.
            folder = re.sub(r"(^|/)_", r"\1", name.replace("\\", "/"))
            folder = folder.replace("layer_checkpoint_dependencies", "layers")
            if folder.startswith("layers/") and folder.endswith("/vars"):
                group = member(file, name)
                arrays = [member(group, str(index)) for index in range(len(group))]
                folders[folder.removesuffix("vars")] = arrays
        return {folder: arrays for folder, arrays in folders.items() if arrays}

    def _kernel(self, folder: str, layer: Layer) -> h5py.Dataset:
        return self._folders[f"{folder}/"][0]

    def _find(self, model: Layer, needs: Needs) -> Found:
        found: Found = {}
        left = dict(self._folders)
        earlier: defaultdict[tuple[str, str], list[Layer]] = defaultdict(list)
        for folder, layer in model.walk():
            by_folder: defaultdict[str, list[Slot]] = defaultdict(list)
            for name in needs.get(layer, ()):
                by_folder[folder + name[: name.rfind("/") + 1]].append(Slot(layer, name))
            namesakes = earlier[layer.kind, layer.name]
            if by_folder and len(namesakes) == 1 and not any(own in left for own in by_folder):
                # A layer that two models share is stored with the first.
                found |= {Slot(layer, n): found[Slot(namesakes[0], n)] for n in needs[layer]}
                continue
            namesakes.append(layer)
            for own, slots in by_folder.items():
                arrays = left.pop(own, [])
                arrays = arrays[: len(slots)] if layer.kind in _WITH_UNUSED else arrays
                if len(arrays) != len(slots):
                    raise self._misfit(_miscount(layer, len(arrays), len(slots)))
                found.update(zip(slots, arrays, strict=True))
        # A dropout layer may keep its seed, in whole numbers.
        spare = [folder for folder, arrays in left.items() if arrays[0].dtype.kind not in "iu"]
        if spare and self.is_paired:
            raise self._misfit(f"no layer takes those in {spare[0]!r}")
        return found


class ListStore(Store):
    """Of `.h5`: for each outermost layer, one list of all the weights inside it."""

    def __init__(self, group: h5py.Group, path: Path, is_paired: bool) -> None:
        super().__init__(path, is_paired)
        self._group = group

    def _kernel(self, folder: str, layer: Layer) -> h5py.Dataset:
        arrays = self._listed(layer.name)
        return next(array for name, array in arrays.items() if _stem(name) == "kernel")

    def _listed(self, layer_name: str) -> dict[str, h5py.Dataset]:
        group = member(self._group, layer_name)
        names = text_list_attribute(group, "weight_names")
        return {name: member(group, name) for name in names if not _stem(name).startswith(_UNUSED)}

    def _find(self, model: Layer, needs: Needs) -> Found:
        owned = {part: dict(_owned(part, part, needs)) for part in model.parts.values()}
        owned = {layer: owners for layer, owners in owned.items() if owners}
        names = [layer.name for layer in owned]
        # Before Keras 2.2.3 the JSON has no name for an inner Sequential.
        if self.is_paired or not all(names):
            every = text_list_attribute(self._group, "layer_names")
            stored = [name for name in every if self._listed(name)]
            if len(stored) != len(names):
                raise self._misfit(f"they are of {len(stored)} layers, not {len(names)}")
            # A model that is built again numbers its layers on, so Keras goes by their order.
            names = names if set(names) == set(stored) else stored
        found: Found = {}
        for (layer, owners), name in zip(owned.items(), names, strict=True):
            found |= self._shared_out(layer, owners, self._listed(name))
        return found

    def _shared_out(
        self, layer: Layer, owners: Mapping[Slot, str], arrays: Mapping[str, h5py.Dataset]
    ) -> Found:
        # A layer that two models inside it share is listed once.
        firsts: dict[Hashable, Slot] = {}
        is_shared = len(arrays) < len(owners)
        same = {
            slot: firsts.setdefault(
                (owner, slot.layer.name, slot.name) if is_shared else slot, slot
            )
            for slot, owner in owners.items()
        }
        # The list has what is frozen last.
        slots = sorted(
            firsts.values(), key=lambda s: not s.layer.trainable or s.name in _STATISTICS
        )
        if len(arrays) != len(slots):
            raise self._misfit(_miscount(layer, len(arrays), len(slots)))
        known = set(owners.values())
        stored = [
            (next((part for part in name.split("/")[::-1] if part in known), ""), _stem(name))
            for name in arrays
        ]
        places = _matched([(owners[slot], _stem(slot.name)) for slot in slots], stored)
        names, listed = list(arrays), list(arrays.values())
        if any(part.is_model for _, part in layer.walk() if part is not layer):
            pairs = [(owners[slot], names[at]) for slot, at in zip(slots, places, strict=True)]
            if not _are_numbered_alike(pairs):
                raise self._misfit(
                    f"the weights in {layer} have other names and another order than its layers, "
                    "as those of a frozen inner model do; save the whole model in one file"
                )
        found = {slot: listed[place] for slot, place in zip(slots, places, strict=True)}
        return {slot: found[first] for slot, first in same.items()}


def _owned(layer: Layer, owner: Layer, needs: Needs) -> Iterator[tuple[Slot, str]]:
    """The weights in a layer, each with the name under which the nearest model knows its holder."""
    for name in needs.get(layer, ()):
        yield Slot(layer, name), owner.name
    for part in layer.parts.values():
        yield from _owned(part, part if layer.is_model else owner, needs)


def _matched(wanted: Sequence[tuple[str, str]], stored: Sequence[tuple[str, str]]) -> list[int]:
    """The place of each wanted (layer, weight), by as much of the stored names as fits.

    The order alone would take a frozen gamma for beta, and the names alone are not dependable.
    """
    start = next(
        start
        for start in range(3)
        if Counter(key[start:] for key in wanted) == Counter(key[start:] for key in stored)
    )
    places = defaultdict(list)
    for place, key in reversed(list(enumerate(stored))):
        places[key[start:]].append(place)
    return [places[key[start:]].pop() for key in wanted]


def _are_numbered_alike(pairs: Sequence[tuple[str, str]]) -> bool:
    """Whether layers, and the weights that each was matched with, were made in the same order.

    Old JSON does not say that a model is frozen, which moves its weights to the end of a list.
    """
    numbers = defaultdict(list)
    for layer, weight in pairs:
        own, stored = _NUMBERED.match(layer), _NUMBERED.match(weight.split("/")[-2:][0])
        if own and stored and own[1] == stored[1]:
            numbers[own[1]].append((int(own[2] or 0), int(stored[2] or 0)))
    return all(sorted(each) == sorted(each, key=itemgetter(1, 0)) for each in numbers.values())


def _stem(name: str) -> str:
    """`kernel`, of `dense_1/kernel_2:0`. Only Keras 2 has the prefix for a depthwise one."""
    return re.sub(r"^.*/|(_\d+)?(:\d+)?$", "", name).removeprefix("depthwise_")


def _miscount(layer: Layer, stored: int, wanted: int) -> str:
    if not stored:
        return f"the weights of {layer} are missing"
    return f"{layer} has {stored} arrays of weights, where its options make {wanted}"
