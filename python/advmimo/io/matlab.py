"""MATLAB files."""

from typing import Any

from advmimo.io.files import PathLike, check_readable, parsing


def read_mat(path: PathLike) -> dict[str, Any]:
    """The variables of a file up to version 7, as SciPy gives them."""
    import scipy.io  # slow to import

    with parsing(check_readable(path), "MATLAB file"):
        variables = scipy.io.loadmat(path, appendmat=False)
    return {name: value for name, value in variables.items() if not name.startswith("__")}
