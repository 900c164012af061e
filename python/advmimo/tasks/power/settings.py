"""The radio system and the task's settings. Free of torch, so that `--help` is quick."""

import math
import re
from dataclasses import dataclass

from advmimo.errors import InputError, check_count
from advmimo.live import as_source
from advmimo.settings import as_paths, setting, settle_choices

CELL_WIDTH_M = 500.0
MIN_DISTANCE_M = 35.0
INPUT_UNIT_M = 145.445
"""The metres in one unit of the networks' input: the standard deviation of a user's coordinate
within its cell. So `eps=0.2` moves each coordinate by up to 29 m."""
# Networks of large-scale fading take (β - centre) / unit: about the gains' mean and deviation.
FADING_CENTRE_DB, FADING_UNIT_DB = -130.0, 10.0
MAX_POWER_MW = 500.0
"""The power budget Pmax in mW: the most that a base station may send to all of its users
together."""
UPLINK_POWER_MW = 100.0
NOISE_DBM = -174 + 10 * math.log10(20e6) + 7
COHERENCE_SAMPLES = 200
ANGULAR_SPREAD_RAD = math.radians(10)

TRAINING_DROPS = 20_000
PRECODERS = ("mr", "mmmse")
SCALINGS = ("zscore", "zscore_db", "metres")
FADING_SCALINGS = ("zscore", "db", "db_over_noise")
LOCAL_LINKS = ("from_station", "to_users", "own")
"""Those that differ from cell to cell."""
LINKS = ("all", "all_by_cell", "all_by_user", "serving", *LOCAL_LINKS)
AIMS = ("budget", "sum_se", "weakest_user", "own_se")
THREATS = ("auto", "per_cell", "shared", "offset")
SOLVER_DROPS = 100
HIDDEN_WIDTHS = {"model1": (64, 32, 32, 32), "model2": (512, 256, 128, 128)}

# One base station's correlation matrices are held at once: 1 GiB in float64 at this limit.
MAX_CORRELATION_ENTRIES = 2**27


@dataclass(frozen=True, kw_only=True)
class System:
    """The size of the radio system: L cells, each with K users and a base station of M antennas.

    The cells are squares of 500 m, with the base station in the middle. The area wraps round at its
    edges, so that every cell has neighbours on all sides.

    Example:
        >>> from advmimo.tasks.power import System
        >>> system = System(cells=6, users=3)
        >>> system.grid, system.input_width
        ((3, 2), 36)
    """

    cells: int = setting(4, "Cells (L), in the squarest grid that holds them.")
    users: int = setting(5, "Users in each cell (K).")
    antennas: int = setting(100, "Antennas of each base station (M).")

    def __post_init__(self) -> None:
        check_count("cells", self.cells, most=64)
        check_count("users", self.users, most=64)
        check_count("antennas", self.antennas, most=1024)
        if self.cells * self.users * self.antennas**2 > MAX_CORRELATION_ENTRIES:
            raise InputError(
                f"cells * users * antennas^2 must be at most {MAX_CORRELATION_ENTRIES:,}"
            )

    @property
    def grid(self) -> tuple[int, int]:
        """Cells along x and along y; cell `i` is at column `i // along_y`, row `i % along_y`."""
        along_y = max(n for n in range(1, math.isqrt(self.cells) + 1) if self.cells % n == 0)
        return self.cells // along_y, along_y

    @property
    def input_width(self) -> int:
        """2 L K: the number of coordinates in a drop."""
        return 2 * self.cells * self.users


@dataclass(frozen=True, kw_only=True)
class Settings(System):
    """The options of the power task."""

    precoder: str = setting(
        "mr",
        "mr or mmmse; by default what your networks were trained for.",
        choices=PRECODERS,
        fitted=True,
    )
    arch: str = setting(
        "model2",
        "The built-in architecture: model1 or model2.",
        choices=HIDDEN_WIDTHS,
        picks_model=True,
    )
    central: bool = setting(
        False,
        "One network gives all cells' powers; by default what your model does.",
        fitted=True,
    )
    inputs: str = setting(
        "positions",
        "What the networks take: positions, or large-scale fading in dB.",
        choices=("positions", "fading"),
    )
    aim: str = setting(
        "budget",
        "What the attacker is after: budget, sum_se, weakest_user or own_se.",
        threat=True,
        choices=AIMS,
    )
    threat: str = setting(
        "auto",
        "The lie: per_cell, shared by all cells, or one offset for all spoofed users. "
        "auto is per_cell for the budget, and shared for SE or a central network.",
        threat=True,
        choices=THREATS,
    )
    misreported: str = setting(
        "gains",
        "With --inputs fading, what is false: gains, or positions where eps is in metres.",
        threat=True,
        choices=("gains", "positions"),
        for_metres="positions",
        needs=("inputs", ["fading"]),
    )
    spoofed_users: str = setting(
        "",
        "Only these users move, such as 0,7; user k of cell l is l K + k, from 0. "
        "By default all do, or for own_se user 0.",
        threat=True,
    )
    stay_in_cell: bool = setting(False, "No user is moved out of its cell.", threat=True)
    budget_only: bool = setting(
        False,
        "Leave out the second attack, aimed at sum SE, that --aim budget makes.",
        stored=False,
        needs=("aim", ["budget"]),
    )
    solver_drops: int = setting(
        SOLVER_DROPS,
        "With --aim sum_se, the exact solver is told the lie on this many drops; 0 for none.",
        stored=False,
        needs=("aim", ["sum_se"]),
    )
    data: list[str] | None = setting(
        None, "Drops to use: a dataset, or .mat, .npy, .npz or CSV.", stored=False, data=True
    )
    samples_in: str = setting(
        "auto",
        "How that file holds them: auto, rows or columns.",
        stored=False,
        choices=("auto", "rows", "columns"),
    )
    scaling: str = setting(
        "zscore",
        "What your networks take: zscore, zscore_db or metres; of fading, zscore, db or "
        "db_over_noise.",
        stored=False,
        choices=(*SCALINGS, *FADING_SCALINGS[1:]),
    )
    links: str = setting(
        "all",
        "Which gains your networks of fading take: all, all_by_cell, all_by_user, serving, "
        "from_station, to_users or own.",
        stored=False,
        choices=LINKS,
        needs=("inputs", ["fading"]),
    )
    powers_in: str = setting(
        "mw",
        "What your networks give: mw, w, dbm, or shares of the budget.",
        stored=False,
        choices=("mw", "w", "dbm", "shares"),
    )
    statistics: str = setting(
        "",
        "For their z-score: a file with mean and std, or their training data.",
        stored=False,
        path=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "data", as_paths(self.data))
        object.__setattr__(self, "statistics", as_source(self.statistics))
        if len(self.data or ()) > 1:
            raise InputError("the power task takes one --data file; for other data see --task")
        settle_choices(self)
        self._check_inputs()
        check_count("solver drops", self.solver_drops, least=0)
        if self.solver_drops != SOLVER_DROPS and self.aim != "sum_se":
            raise InputError("--solver-drops needs --aim sum_se")
        if self.budget_only and self.aim != "budget":
            raise InputError(f"--budget-only does not go with --aim {self.aim}")
        if not re.fullmatch(r"(\d+(\s*,\s*\d+)*)?", self.spoofed_users.strip()):
            raise InputError(f"write spoofed users like 0,7, not {self.spoofed_users!r}")
        for user in self.spoofed:
            check_count("a spoofed user", user, least=0, most=self.cells * self.users - 1)

    def _check_inputs(self) -> None:
        if self.takes_fading and self.scaling not in FADING_SCALINGS:
            raise InputError(
                f"for fading, --scaling is zscore, db or db_over_noise, not {self.scaling}"
            )
        if not self.takes_fading and self.scaling not in SCALINGS:
            raise InputError(f"--scaling {self.scaling} needs --inputs fading")
        if not self.takes_fading and self.links != "all":
            raise InputError("--links needs --inputs fading")
        if self.statistics and not self.scaling.startswith("zscore"):
            others = "" if self.takes_fading else " or zscore_db"
            raise InputError(f"--statistics needs --scaling zscore{others}")
        if self.stay_in_cell and self.lies_about_gains:
            raise InputError("--stay-in-cell needs --misreported positions")

    @property
    def takes_fading(self) -> bool:
        """Whether the networks take large-scale fading, and not positions."""
        return self.inputs == "fading"

    @property
    def lies_about_gains(self) -> bool:
        """Whether the attacker changes those gains directly."""
        return self.takes_fading and self.misreported == "gains"

    @property
    def lies_through_path_loss(self) -> bool:
        """Whether the attacker changes positions, from which the networks' gains follow."""
        return self.takes_fading and self.misreported == "positions"

    @property
    def network_width(self) -> int:
        """The width of the model's input: 2 L K coordinates, or L L K gains `[bs, cell, ue]`."""
        return self.cells**2 * self.users if self.takes_fading else self.input_width

    @property
    def lie_width(self) -> int:
        """How many numbers of a drop the attacker makes false, if all users lie."""
        return self.network_width if self.lies_about_gains else self.input_width

    @property
    def has_own_scaling(self) -> bool:
        """Whether the user's networks take their inputs on another scale than the built-in ones."""
        return self.scaling != "zscore" or bool(self.statistics)

    def check_built_in_scaling(self) -> None:
        """Refuses the settings that describe a user's networks, where built-in ones are used."""
        if self.has_own_scaling:
            raise InputError("--scaling and --statistics describe your own networks; give --model")
        for option, is_given in (
            ("links", self.links != "all"),
            ("powers-in", self.powers_in != "mw"),
        ):
            if is_given:
                raise InputError(
                    f"--{option} describes your own networks; give --model or --model-class"
                )

    @property
    def spoofed(self) -> list[int]:
        """The users who lie, with user k of cell l as l K + k; empty if all do."""
        named = dict.fromkeys(map(int, re.findall(r"\d+", self.spoofed_users)))
        return list(named) or ([0] if self.aim == "own_se" else [])

    def threat_for(self, aim: str) -> str:
        """Works out which kind of lie is told, where `threat` may be auto.

        Args:
            aim: budget, sum_se, weakest_user or own_se.

        Returns:
            per_cell, shared or offset.
        """
        usual = "per_cell" if aim == "budget" and not self.central else "shared"
        return usual if self.threat == "auto" else self.threat

    @property
    def system(self) -> System:
        """The cells, users and antennas alone."""
        return System(cells=self.cells, users=self.users, antennas=self.antennas)
