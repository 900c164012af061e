"""One small scenario, written in each of DeepMIMO's three layouts."""

import json
import math

import numpy as np
import scipy.io

# Two grids: 3 rows of 4 users, then 2 rows of 5.
GRIDS, USERS, STATIONS, TRANSMIT_DBM = [[1, 3, 4], [4, 5, 5]], 22, 3, 30
POSITIONS = np.array(
    [[x, y, 2.0] for y in range(3) for x in range(4)]
    + [[9.0 + x, 7 + y, 2.0] for x in range(2) for y in range(5)]
)
STATION_POSITIONS = np.array([[10.0 * number, -5, 6] for number in range(STATIONS)])
_random = np.random.default_rng(0)
# For each base station and user, rows of dBW, phase, delay, azimuth and zenith, in no order.
# A fifth of the delays are later than a symbol, and users 0 and 9 have no path.
PATHS = [
    [
        _random.uniform([-110, -180, 0, -180, 0], [-80, 180, 2.5e-6, 180, 180], (user % 9, 5))
        .astype(np.float32)
        .astype(np.float64)
        for user in range(USERS)
    ]
    for _ in range(STATIONS)
]


def expected_channel(station, user):
    """Straight from the formula, one path at a time."""
    channel, k = np.zeros((8, 32, 64), complex), np.arange(64)
    m_z, m_y = np.arange(8)[:, None, None], np.arange(32)[:, None]
    for dbw, phase, delay, azimuth, zenith in sorted(PATHS[station][user].tolist(), reverse=True)[
        :5
    ]:
        phase, azimuth, zenith = map(math.radians, (phase, azimuth, zenith))
        if delay * 0.5e9 < 1024:
            steering = m_y * math.sin(zenith) * math.sin(azimuth) + m_z * math.cos(zenith)
            angle = phase - 2 * np.pi * k * delay * 0.5e9 / 1024 + np.pi * steering
            channel += math.sqrt(10 ** (dbw / 10) / 1024) * np.exp(1j * angle)
    return channel.reshape(256, 64)


def write_parameters(path):
    parameters = {"carrier_freq": 28e9, "transmit_power": np.uint8(TRANSMIT_DBM)}
    scipy.io.savemat(path, parameters | {"num_BS": STATIONS, "user_grids": np.uint8(GRIDS)})


def write_v2(folder):
    write_parameters(folder / "s.params.mat")
    for name, places in (("Loc", POSITIONS), ("TX_Loc", STATION_POSITIONS)):
        table = np.column_stack([np.arange(len(places)) + 1, places])
        scipy.io.savemat(folder / f"s.{name}.mat", {f"{name}_array_full": table})
    for station, users in enumerate(PATHS, start=1):
        flat = {"CIR": [USERS], "DoD": [USERS]}
        for user, paths in enumerate(users, start=1):
            for values in flat.values():
                values += [user, len(paths)]
            for index, (dbw, phase, delay, azimuth, zenith) in enumerate(paths, start=1):
                flat["CIR"] += [index, phase, delay, dbw + TRANSMIT_DBM]
                flat["DoD"] += [index, azimuth, zenith, 0]
        for name, values in flat.items():
            scipy.io.savemat(folder / f"s.{station}.{name}.mat", {f"{name}_array_full": values})


def write_v3(folder):
    write_parameters(folder / "params.mat")
    for station, users in enumerate(PATHS):
        for start, end in ((0, 9), (9, 10), (10, USERS)):
            cells = np.empty((1, end - start), object)
            for index, paths in enumerate(users[start:end]):
                dbw, phase, delay, azimuth, zenith = paths.T
                rows = [
                    phase,
                    delay,
                    dbw + TRANSMIT_DBM,
                    -azimuth,
                    -zenith,
                    azimuth,
                    zenith,
                    0 * dbw,
                ]
                cells[0, index] = {"p": np.array(rows)}
            variables = {"channels": cells, "rx_locs": POSITIONS[start:end]}
            variables["tx_loc"] = STATION_POSITIONS[station]
            scipy.io.savemat(folder / f"BS{station + 1}_UE_{start}-{end}.mat", variables)


def write_v4(folder, save=lambda stem, arrays: np.savez(f"{stem}.npz", **arrays)):
    ids, receivers = [4, 2, 3], {0: slice(12), 1: slice(12, None)}
    sets = [{"id": rx, "name": f"RX_{rx + 1}", "is_tx": False} for rx in receivers]
    sets += [{"id": tx, "name": f"TX_{n + 1}", "is_tx": True} for n, tx in enumerate(ids)]
    sets = {f"txrx_set_{s['id']}": s | {"is_rx": True, "num_points": 1} for s in sets}
    (folder / "params.json").write_text(
        json.dumps({"rt_params": {"frequency": 28e9}, "txrx_sets": sets})
    )
    for station, tx in enumerate(ids):
        padded = np.full((USERS, 10, 5), np.nan, np.float32)
        for user, paths in enumerate(PATHS[station]):
            padded[user, : len(paths)] = paths
        for rx, users in receivers.items():
            keys = ("power", "phase", "delay", "aod_az", "aod_el")
            arrays = {key: padded[users, :, column] for column, key in enumerate(keys)}
            arrays |= {"rx_pos": POSITIONS[users], "tx_pos": STATION_POSITIONS[station]}
            for key, array in arrays.items():
                save(folder / f"{key}_t{tx:03}_tx000_r{rx:03}", {key: array})
