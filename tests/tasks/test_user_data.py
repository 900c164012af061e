"""A researcher's own data, scalings and task."""

import io
import random
import runpy
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from advmimo import InputError, Joint
from advmimo.graph.weights import affine
from advmimo.io import save_checkpoint
from advmimo.io.csv.numbers import read_csv
from advmimo.tasks import beam, power
from advmimo.tasks.power import choosing, geometry
from advmimo.tasks.power.user_data import flat_positions, read_drops

ROOT = Path(__file__).parents[2]
POSITIONS = power.load_test_drops().positions_m[:60]
TABLE = flat_positions(POSITIONS).numpy()
NAMES = [f"{axis}{user}" for axis in "xy" for user in range(1, 21)]


def csv_text(rows, separator=",", decimal=".", ending="\n"):
    cells = ([str(cell).replace(".", decimal) for cell in row] for row in rows)
    return "".join(separator.join(row) + ending for row in cells)


def write_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in variables.items():
            file[name] = array.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SHUFFLED = random.Random(0).sample(range(40), 40)
WRITERS = {
    "rows.npy": lambda p: np.save(p, TABLE),
    "columns.npy": lambda p: np.save(p, TABLE.T),
    "nested.npy": lambda p: np.save(p, POSITIONS.numpy()),
    "named.npz": lambda p: np.savez(p, x=TABLE / 7, positions_m=TABLE),
    "unnamed.npz": lambda p: np.savez(p, TABLE, seed=3),
    "v5.mat": lambda p: scipy.io.savemat(
        p, {"Input_tr": TABLE.T, "Input_tr_dB": np.log10(TABLE.T)}
    ),
    "v73.mat": lambda p: write_v73(p, {"Input_tr": TABLE.T, "Input_tr_dB": np.log10(TABLE.T)}),
    "plain.csv": lambda p: p.write_text(csv_text(TABLE)),
    "columns.CSV": lambda p: p.write_text(csv_text(TABLE.T)),
    "spaces.txt": lambda p: np.savetxt(p, TABLE, header="positions"),
    "excel.csv": lambda p: p.write_bytes(
        csv_text(
            [["Drops, run 3", *[""] * 39], [], NAMES, *TABLE[:9], [""] * 40, *TABLE[9:]],
            ";",
            ",",
            "\r\n",
        ).encode("utf-8-sig")
    ),
    "shuffled.csv": lambda p: p.write_text(
        csv_text([[NAMES[i].upper() + " (m)" for i in SHUFFLED], *TABLE[:, SHUFFLED]])
    ),
    "remarks.csv": lambda p: p.write_text(
        csv_text([[*NAMES, "note"], ["#1", *TABLE[0]], *([*row, "ok"] for row in TABLE)]).replace(
            "#1,", "# "
        )
    ),
    "windows.csv": lambda p: p.write_bytes(csv_text([["Läufe"], *TABLE]).encode("cp1252")),
    "pandas.csv": lambda p: p.write_text(
        csv_text([["", *range(40)], *([i, *row] for i, row in enumerate(TABLE))])
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_drops(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert torch.equal(
        read_drops(tmp_path / name, power.PowerTask().settings).positions_m, POSITIONS
    )


@given(
    table=st.lists(
        st.lists(st.floats(-1e6, 1e6).map(lambda v: f"{v:.5f}"), min_size=3, max_size=3),
        min_size=1,
        max_size=5,
    ),
    dialect=st.sampled_from(
        [(",", "."), (";", ","), (";", "."), ("\t", ","), (" ", "."), (", ", ".")]
    ),
    above=st.sampled_from([[], [["My title"]], [[], ["a", "b", "c"]]]),
)
def test_csv_round_trip(tmp_path, table, dialect, above):
    (tmp_path / "t.csv").write_text(csv_text([*above, *table], *dialect))
    np.testing.assert_array_equal(read_csv(tmp_path / "t.csv")[0], np.array(table, float))


def spoiled(row, column, cell):
    rows = TABLE.tolist()
    rows[row][column] = cell
    return csv_text([NAMES, *rows])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (spoiled(4, 2, ""), "row 6, column 3: the cell is empty"),
        (spoiled(0, 39, ""), "row 2, column 40: the cell is empty"),
        (spoiled(4, 0, "#N/A"), "row 6, column 1: '#N/A'"),
        (spoiled(0, 0, "").partition("\n")[2], "row 1, column 1: the cell is empty"),
        (spoiled(4, 2, "NaN"), "row 6, column 3: 'NaN'"),
        (spoiled(4, 2, "1,2"), "row 6 has more cells"),
        ("1,234;567\n2,345;678", "decimal mark or group thousands"),
        ("", "no row of numbers"),
        (csv_text(TABLE[:40]), "--samples-in"),
        (csv_text(TABLE[:, :39]), r"shape \[60, 39\]"),
        (csv_text(TABLE / 1000), "kilometres"),
        (csv_text(POSITIONS.flatten(1).numpy()), "x and y seem to alternate"),
        (csv_text(145.445 * power.to_inputs(POSITIONS, power.System()).numpy()), "relative"),
        (csv_text([["x1", *NAMES[:39]], *TABLE]), "an x and a y for each"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_wrong_with_a_table_is_named(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=rf"t\.csv: .*{message}"):
        read_drops(tmp_path / "t.csv", power.PowerTask().settings)


def test_oversized_and_damaged_files_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**11, 40)}
    )
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    for name, content in (("b.npz", header.getvalue()), ("c.npz", bytes(2**27 + 1))):
        with zipfile.ZipFile(
            tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive:
            archive.writestr("positions_m.npy", content)
    scipy.io.savemat(tmp_path / "e.mat", {"s": {"a": np.zeros(2**24 + 1)}}, do_compression=True)
    write_v73(tmp_path / "d.mat", {})
    with h5py.File(tmp_path / "d.mat", "a") as file:
        file.create_dataset("Input_tr", (10**11, 40), "f8")
    for name, message in [
        ("a.npy", "damaged"),
        ("b.npz", "holds less"),
        ("c.npz", "limit"),
        ("d.mat", "limit"),
        ("e.mat", "limit"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            read_drops(tmp_path / name, power.PowerTask().settings)

    rng = random.Random(0)
    for name in ("rows.npy", "named.npz", "v5.mat", "v73.mat", "excel.csv"):
        WRITERS[name](tmp_path / name)
        content = (tmp_path / name).read_bytes()
        for _ in range(15):
            (tmp_path / name).write_bytes(
                content[: rng.randrange(200)]
                if "csv" in name
                else content[: rng.randrange(len(content) // 3)]
            )
            with pytest.raises(InputError, match=name):
                read_drops(tmp_path / name, power.PowerTask().settings)


@pytest.fixture
def run(run, monkeypatch):
    monkeypatch.setattr(choosing, "SIMULATED_SE_DROPS", 2)
    return run


def test_published_networks_give_the_same_rates_from_every_format(run, reference_data):
    table = np.load(reference_data / "power/drops.npz")["positions_m"]
    (
        np.save("d.npy", table),
        scipy.io.savemat("d.mat", {"Input_tr": table.T}),
        np.savetxt("d.csv", table, delimiter=","),
    )
    models = " ".join(
        f"--model {reference_data}/power/keras/ORIG_NN_MR_maxprod_cell_{n}.h5" for n in "1234"
    )
    rows = [
        run(f"attack {models} --data d.{kind} --attack mi_fgsm --json")["rows"]
        for kind in ("npy", "mat", "csv")
    ]
    assert rows[0] == rows[1] == rows[2]
    assert (rows[0][0]["samples"], rows[0][0]["success_rate"]) == (
        500,
        pytest.approx(0.696, abs=0.002),
    )
    assert (
        run(f"certify {models} --data d.mat --eps 10cm --samples 3 --json")["rows"][0]["samples"]
        == 3
    )


def save_foreign(before=(), after=()):
    networks = power.load_networks("model1")
    save_checkpoint(
        "m.safetensors", Joint(nn.Sequential(*before, *net, *after) for net in networks)
    )


def test_a_metre_is_a_metre_under_every_scaling(run):
    np.save("d.npy", TABLE)
    command = "attack --model m.safetensors --data d.npy --eps 20m --attack fgsm --json"
    centres = flat_positions(
        geometry.base_stations(power.System())[None, :, None].expand(1, 4, 5, 2)
    )[0]
    save_foreign()
    (expected,) = run(command)["rows"]
    assert expected["success_rate"] > 0.05
    np.savez("s.npz", mean=np.full(40, 400.0), std=np.full(40, 50.0))
    for before, options in [
        (affine(centres, 1 / 145.445).module(), "--scaling metres"),
        (affine((centres - 400) / 50, 50 / 145.445).module(), "--statistics s.npz"),
    ]:
        save_foreign([before])
        (row,) = run(f"{command} {options}")["rows"]
        assert (row["success_rate"], row["kernel"]) == (
            expected["success_rate"],
            expected["kernel"],
        )
        assert "give a unit" in run(f"{command} {options} --eps 0.2", 1)
    save_foreign([affine(centres, 1 / 145.445).module()])
    assert "--scaling" in run(command, 1)
    run("train --model m.safetensors --scaling metres --defense projection --out p.safetensors")
    (projected,) = run(command.replace("m.safetensors", "p.safetensors") + " --samples 4")["rows"]
    assert projected["clean_sum_se"] == pytest.approx(projected["undefended_sum_se"], abs=0.01)
    for factor, message in ((0.4, "not to nearly 500"), (1.09, "drops are feasible")):
        save_foreign(after=[affine(scale=factor).module()])
        assert message in run(command, 1)
    save_foreign(after=[affine(scale=1e-3).module()])
    assert "they look like W" in run(command, 1)


def test_decibel_scaling_is_the_published_one(tmp_path):
    np.save(tmp_path / "training.npy", TABLE)
    task = power.PowerTask(scaling="zscore_db", statistics=str(tmp_path / "training.npy"))
    decibels = 10 * np.log10(TABLE)
    adapted = nn.Sequential(*power.foreign.input_adapter(task.settings))(
        power.to_inputs(POSITIONS, task.settings)
    )
    np.testing.assert_allclose(
        adapted, (decibels - decibels.mean(0)) / decibels.std(0, ddof=1), atol=1e-3
    )


def test_simulate_writes_the_published_layout_and_train_reads_it(run):
    system = "--cells 2 --users 3 --antennas 4"
    run(f"simulate {system} --drops 20 --realisations 5 --out d.mat")
    assert [path.name for path in Path().iterdir()] == ["d.mat"]
    variables, task = scipy.io.loadmat("d.mat"), power.PowerTask(cells=2, users=3, antennas=4)
    expected = power.simulate(20, system=task.settings.system, realisations=5)
    assert variables["Input_tr_dB_normalized"].shape == (12, 20)
    assert variables["Input_tr"][6 + 4, 7] == expected.positions_m[7, 1, 1, 1]
    np.testing.assert_allclose(
        variables["Output_tr_MMMSE_maxprod_cell_2"][:3].T, expected.powers_mw("mmmse")[:, 1]
    )
    assert torch.equal(read_drops(Path("d.mat"), task.settings).powers_mw, expected.powers_mw("mr"))
    np.save("positions.npy", variables["Input_tr"])
    for index, data in enumerate(("d.mat", "positions.npy")):
        run(f"train {system} --arch model1 --data {data} --steps 2 --out {index}.safetensors")
    assert "exists" in run(f"simulate {system} --drops 20 --out d.mat", 1)


def test_beam_task_on_the_originals_arrays(run):
    users = beam.BeamTask(rows="40-50", antennas_y=4, antennas_z=2, used_subcarriers=8).users
    everyone = torch.arange(len(users.inputs))
    inputs = torch.complex(*users.inputs.chunk(2, 1)).numpy()
    scipy.io.savemat("DLCB_input.mat", {"DL_input": inputs})
    write_v73(Path("DLCB_output.mat"), {"DL_output": users.targets(everyone).flatten(1).numpy()})
    options = (
        "--task beam --antennas-y 4 --antennas-z 2 --data DLCB_output.mat --data DLCB_input.mat"
    )
    run(f"train {options} --steps 80 --batch-size 128 --out m.safetensors")
    command = "--task beam --model m.safetensors --samples 100"
    (row,) = run(f"attack {command} --attack pgd --steps 5 --json")["rows"]
    assert row["gain_ratio"] < row["clean_gain_ratio"] > row["constant_gain_ratio"]
    assert "rate" not in row
    assert "of best" in run(f"attack {command} --attack fgsm")
    assert "floor" in run("certify --task beam --model m.safetensors --samples 4 --eps 1e-5")
    np.save("y.npy", users.targets(everyone).numpy())
    Path("x.csv").write_text(
        csv_text([["", *range(32)], *([i, *row] for i, row in enumerate(users.inputs.tolist()))])
    )
    whole = beam.BeamTask(antennas_y=4, antennas_z=2, data=["x.csv", "y.npy"], split="all").users
    assert torch.equal(whole.inputs, users.inputs)
    assert len(whole.test) == len(everyone)
    np.savez("raw.npz", inputs=inputs * 1e-6, targets=users.targets(everyone).numpy())
    assert "divide them by one scale" in run(f"attack {command} --data raw.npz", 1)


@pytest.mark.slow
def test_a_users_own_task(run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = "--task localisation:Localisation --receivers 8"
    noise, pgd = run(f"attack {options} --eps 2dB --attack random_sign --attack pgd --json")["rows"]
    assert pgd["clean_success_rate"] < noise["success_rate"] < pgd["success_rate"]
    assert pgd["eps_db"] == 2
    assert "proven safe" in run(f"certify {options} --eps 0.1dB --samples 20")
    run(f"train {options} --defense adversarial --steps 20 --out m.safetensors")
    assert "AdversarialTraining" in run(f"attack {options} --model m.safetensors --attack fgsm")
    example = sys.modules["localisation"].Localisation
    monkeypatch.setattr(
        example, "new_network", lambda *_: nn.Sequential(nn.Linear(8, 2), nn.GELU())
    )
    (edited,) = run(f"attack {options} --attack fgsm --json")["rows"]
    assert edited["clean_value"] > 2 * pgd["clean_value"]
    noted = type("Noted", (nn.Linear,), {"get_extra_state": lambda self: "notes"})
    monkeypatch.setattr(example, "new_network", lambda *_: noted(8, 2))
    assert "cannot hold '_extra_state'" in run(
        f"train {options} --steps 999999999 --out g.safetensors", 1
    )
    assert "is no Task" in run("attack --task pathlib:Path", 1)


@pytest.mark.parametrize("name", ["convolutional", "own_training_loop"])
def test_example_scripts_show_what_they_say(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    figures = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert figures[-1] < figures[0] / 2
