"""Tracing a scenario with Sionna RT, which is an extra."""

import math
import shutil
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any
from xml.etree import ElementTree

import torch
from torch import Tensor

from advmimo.errors import BackendError, InputError, choose
from advmimo.io import rays
from advmimo.io.destinations import Destination, partial_folder, reserved
from advmimo.io.files import SUFFIX, PathLike, check_readable, file_digest, parsing
from advmimo.io.rays import Paths, Rays, Selection
from advmimo.runtime.interrupts import interruptible, stopping
from advmimo.runtime.progress import Progress, silent
from advmimo.tasks.beam.trace_recipe import Box, TraceRecipe

# Sionna compiles once for each size of batch, at a cost that grows faster than the size.
_USERS_AT_ONCE = 250
_OLDEST_LLVM = 16
_LLVM_REMEDY = (
    "install a recent one (on Debian or Ubuntu: apt install libllvm19) and point "
    "DRJIT_LIBLLVM_PATH at it, such as /usr/lib/x86_64-linux-gnu/libLLVM-19.so"
)


def trace(
    recipe: TraceRecipe, out: PathLike, *, overwrite: bool = False, progress: Progress = silent
) -> Rays:
    """Makes a scenario by ray tracing with Sionna RT, as `advmimo trace` does.

    Args:
        recipe: The scene, the base stations and the users.
        out: The `.safetensors` file to write, for `load_scenario` or `--scenario`. The same call
            resumes after an interrupt.
        overwrite: Replace what is at `out`, which is otherwise refused.
        progress: Called as `progress(label, done, total)` while the job runs.

    Returns:
        The rays as they were stored, like those of `Scenario.rays`.

    Raises:
        BackendError: The `trace` extra is not installed, or there is neither a GPU nor LLVM 16 or
            later.
        InputError: The scene cannot be built, or no user has a path.
    """
    with interruptible(), reserved(out, overwrite=overwrite) as destination:
        return _trace(recipe, destination, stopping(progress))


def _trace(recipe: TraceRecipe, destination: Destination, progress: Progress) -> Rays:
    out, sionna = destination.path, _import_sionna()
    scene = _build_scene(sionna, recipe)
    grid = recipe.users
    rows, length = grid.shape
    y, x = torch.cartesian_prod(torch.arange(rows), torch.arange(length)).double().T * grid.spacing
    users = torch.stack([x + grid.x[0], y + grid.y[0], torch.full_like(x, grid.height)], 1).float()
    stations = torch.tensor(recipe.base_stations, dtype=torch.float32)
    info = {"recipe": asdict(recipe), "sionna_rt": sionna.__version__}
    own_scene = recipe.scene is not None and recipe.scene.lower().endswith(".xml")
    files = _scene_digests(Path(str(recipe.scene)), set()) if own_scene else []
    folder, everything = partial_folder(out, info | {"files": files}), Selection(paths=recipe.paths)
    if recipe.scene:
        info["recipe"]["scene"] = Path(recipe.scene).name

    def store(path: Path, paths: Paths, positions: Tensor, users_a_row: int) -> None:
        numbers = list(range(1, len(stations) + 1))
        places = range(len(positions))
        found = Rays(paths, recipe.carrier_hz, numbers, stations, places, positions, info)
        rays.save_rays(path, found, users_a_row)

    parts = []
    for first in range(0, len(users), _USERS_AT_ONCE):
        progress("Tracing", first, len(users))
        shard, positions = folder / f"{first}{SUFFIX}", users[first : first + _USERS_AT_ONCE]
        if not shard.exists():
            store(shard, _trace_users(sionna, scene, recipe, positions), positions, len(positions))
        parts.append(rays.load_rays(shard, everything).paths)
    progress("Tracing", len(users), len(users))
    paths = rays.join_paths(parts, 1)
    if not paths.amplitude.any():
        shutil.rmtree(folder, ignore_errors=True)
        raise InputError(
            "no user has a path to a base station; check that neither is inside a wall or a box"
        )
    destination.store(lambda draft: store(draft, paths, users, length))
    shutil.rmtree(folder, ignore_errors=True)
    return rays.load_rays(out, everything)


def _scene_digests(file: Path, seen: set[Path]) -> list[str]:
    """Of a scene and the meshes and scenes that it names, so that an edit starts a trace anew."""
    if file.resolve() in seen or not file.is_file():
        return []
    seen.add(file.resolve())
    digests = [file_digest(file)]
    if file.suffix.lower() == ".xml":
        with parsing(file, "Mitsuba scene"):
            tags = list(ElementTree.parse(file).iter())
        for tag in tags:
            name = tag.get("value") if tag.get("name") == "filename" else tag.get("filename")
            digests += _scene_digests(file.parent / name, seen) if name else []
    return digests


def _import_sionna() -> ModuleType:
    """Checks LLVM first, since an old one aborts the process in the middle of a trace."""
    try:
        import drjit
    except ModuleNotFoundError as error:
        raise BackendError(
            'tracing needs Sionna RT: pip install ".[trace]" in the clone'
        ) from error
    if not drjit.has_backend(drjit.JitBackend.CUDA):
        if not drjit.has_backend(drjit.JitBackend.LLVM):
            raise BackendError(f"tracing on a CPU needs LLVM, and none was found; {_LLVM_REMEDY}")
        version = drjit.detail.llvm_version()[0]
        if version < _OLDEST_LLVM:
            raise BackendError(f"LLVM {version} is too old for tracing; {_LLVM_REMEDY}")
    import sionna.rt

    module: ModuleType = sionna.rt
    return module


def _build_scene(sionna: ModuleType, recipe: TraceRecipe) -> Any:
    source = recipe.scene
    if source is not None and not source.lower().endswith(".xml"):
        known = {k: v for k, v in vars(sionna.scene).items() if str(v).endswith(".xml")}
        source = known[choose("scene", source, [*known, "an .xml file"])]
    elif source is not None:
        check_readable(source)
    try:
        scene = sionna.load_scene(source)
        materials = {
            name: sionna.ITURadioMaterial(f"box-{name}", name, thickness=0.2)
            for name in {box.material for box in recipe.boxes}
        }
        boxes = [
            sionna.SceneObject(_mesh(box), f"box-{index}", radio_material=materials[box.material])
            for index, box in enumerate(recipe.boxes)
        ]
        scene.edit(add=boxes)
        scene.frequency = recipe.carrier_hz
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Sionna cannot build the scene: {error}") from error
    element = sionna.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")
    scene.tx_array = scene.rx_array = element
    for index, position in enumerate(recipe.base_stations):
        scene.add(sionna.Transmitter(f"bs-{index}", [float(value) for value in position]))
    return scene


def _mesh(box: Box) -> Any:
    import mitsuba

    centre = [(low + high) / 2 for low, high in zip(box.low, box.high, strict=True)]
    half = [(high - low) / 2 for low, high in zip(box.low, box.high, strict=True)]
    place = mitsuba.ScalarTransform4f().translate(centre).scale(half)
    return mitsuba.load_dict({"type": "cube", "to_world": place, "face_normals": True})


def _trace_users(sionna: ModuleType, scene: Any, recipe: TraceRecipe, users_m: Tensor) -> Paths:
    """`[bs, user, path]`."""
    for name in list(scene.receivers):
        scene.remove(name)
    for index, position in enumerate(users_m.tolist()):
        scene.add(sionna.Receiver(f"user-{index}", position))
    found = sionna.PathSolver(deterministic=True)(
        scene,
        max_depth=recipe.max_depth,
        samples_per_src=recipe.rays,
        refraction=False,
        diffraction=recipe.diffraction,
    )

    def array(values: Any) -> Tensor:
        by_user = torch.from_numpy(values.numpy()).double()
        shape = len(users_m), len(scene.transmitters), by_user.shape[-1]
        return by_user.reshape(shape).transpose(0, 1)

    gain, delay_s = torch.complex(*map(array, found.a)), array(found.tau)
    # Sionna's coefficients leave out the carrier's phase, exp(-j 2π f τ), with τ absolute.
    phase = gain.angle() - math.tau * (recipe.carrier_hz * delay_s % 1)
    power_db = torch.where(array(found.valid) > 0, 20 * gain.abs().log10(), math.nan)
    angles = array(found.phi_t).rad2deg(), array(found.theta_t).rad2deg()
    return rays.strongest_paths(recipe.paths, power_db, phase.rad2deg(), delay_s, *angles)
