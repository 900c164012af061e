"""The users that a model may be tested on: those that it is known not to have been trained on."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advmimo.errors import InputError
from advmimo.models.origin import origin_of, was_trained_here
from advmimo.results.rows import Row
from advmimo.tasks.beam.fit import check_first_beam, check_fit
from advmimo.tasks.beam.input_checks import check_column_order
from advmimo.tasks.beam.numbered import IF_NEW, records_of
from advmimo.tasks.beam.settings import SHIPPED, Settings
from advmimo.tasks.beam.splits import numbered_split
from advmimo.tasks.beam.users import ArrayUsers, SplitUsers
from advmimo.tasks.fingerprints import SeenRows, fingerprints, likenesses
from advmimo.tasks.splits import in_test_share

_NOTHING = torch.zeros(0, dtype=torch.int64)
_MOST_SCALE_CHANGE = 3.0
_ROWS_OF_ANY_ORDER = 16


def record_of(users: SplitUsers) -> Row:
    """For a checkpoint. `split` holds counts alone, and is all that a private one keeps."""
    alike = likenesses(users.inputs[users.train]) if isinstance(users, ArrayUsers) else _NOTHING
    seen = SeenRows(users.keys[users.train], alike, users.keys[users.test])
    counts = {"users": len(users.train) + len(users.test), "training": len(users.train)}
    some = _whatever_the_order(users.inputs[users.train[:_ROWS_OF_ANY_ORDER]]).tolist()
    stored: Row = seen.stored() | {"of_any_order": some}
    if users.groups is not None:
        stored["groups"] = users.groups[users.train].unique().tolist()
    named = {"columns": users.columns} if isinstance(users, ArrayUsers) and users.columns else {}
    return {"split": counts, "fingerprints": stored, "input_rms": users.input_rms} | named


def users_to_test(users: SplitUsers, model: nn.Module) -> SplitUsers:
    """`users`, with a test set that is clear of every training that went into `model`."""
    info, settings = origin_of(model), users.settings
    if isinstance(users, ArrayUsers) and was_trained_here(info):
        check_column_order(users.columns, info["data"].get("columns", {}))
    if "split" in info.get("data", ()) and not _both_shipped(settings, info):
        users = _unseen(users, info["data"])
    for base in info.get("earlier", ()):
        if not _both_shipped(settings, base):
            users = _unseen_by_base(users, base)
    # A weak model is an honest result on its own data; on other data, it is a mistake.
    if "files" in info and not (was_trained_here(info) and _may_be_own_data(users, info)):
        if not was_trained_here(info):
            check_first_beam(users, model)
        check_fit(users, model, info["files"])
    return users


def check_split(settings: Settings, info: Row) -> None:
    """That it suits the training which `info` describes."""
    split, trained = settings.split, info["settings"].get("split", "random")
    if split != "all" and (split == "area") != (trained == "area"):
        raise InputError(f"the model was trained with split {trained}, not {split}")
    trainings = [info, *info.get("earlier", ())]
    if split != "all" and settings.splits_by_group != bool(info["settings"].get("split_by")):
        raise InputError(
            "the model was trained on rows of every group, so none is held out; train it with "
            f"--split-by or, {IF_NEW}"
        )
    if split == "all" and any(_is_own_shipped(settings, each) for each in trainings):
        raise InputError("the model was trained on this scenario; leave out --split all")


def is_split_in_doubt(settings: Settings, info: Row) -> bool:
    """For a checkpoint of 0.1.0 on data that can have changed, unless the user vouches for it."""
    is_recorded = "split" in info["data"] or _both_shipped(settings, info)
    return not is_recorded and settings.split != "numbered"


def _both_shipped(settings: Settings, info: Row) -> bool:
    """This scenario, and the one that `info` describes training on. Those never change."""
    trained = info["settings"]
    return settings.is_shipped and not trained.get("data") and trained.get("scenario") in SHIPPED


def _is_own_shipped(settings: Settings, info: Row) -> bool:
    return _both_shipped(settings, info) and info["settings"]["scenario"] == settings.scenario


def _may_be_own_data(users: SplitUsers, info: Row) -> bool:
    """False where the model is known to be for another scenario."""
    if _both_shipped(users.settings, info):
        return _is_own_shipped(users.settings, info)
    return isinstance(users, ArrayUsers) or _may_share_rows(users, info["data"])


def _unseen(users: SplitUsers, record: Row) -> SplitUsers:
    """`users`, with a test set that is clear of the training that `record_of` described."""
    if "fingerprints" not in record:
        _check_counts(users, record["split"])
        return users
    clear = _without_fingerprinted(users, record)
    has_features = isinstance(users, ArrayUsers) and users.positions is None
    if has_features and not _may_share_rows(users, record):
        _check_new_inputs(users, record)
    return clear


def _unseen_by_base(users: SplitUsers, info: Row) -> SplitUsers:
    """Likewise for the training of a model that this one was made from, maybe on other data."""
    record = info["data"]
    if "fingerprints" in record:
        return _without_fingerprinted(users, record)
    if "split" in record:
        # Under any other split its training rows are still on the training side.
        if users.settings.split == "all":
            _check_counts(users, record["split"])
        return users
    served = users.on_either_side
    train = served[numbered_split(len(served)).train]
    is_its_data = records_of(len(train), info) == record["records"]
    if is_its_data and info["settings"].get("split") != "area":
        return _without(users, torch.isin(users.test, train))
    return users


def _without_fingerprinted(users: SplitUsers, record: Row) -> SplitUsers:
    seen = SeenRows.restore(record["fingerprints"])
    suspect = is_known = torch.isin(users.keys[users.test], seen.training)
    # Under `all` the user vouches for the rows, and with few features new rows resemble old ones.
    if isinstance(users, ArrayUsers) and users.settings.split != "all":
        suspect = seen.may_be_training(users.keys, likenesses(users.inputs))[users.test]
    if suspect.all() and not is_known.all():
        raise InputError(
            "the data resembles the model's training data, but its values have changed, as by "
            "rounding or scaling, so the rows that were held out cannot be told; give the data as "
            f"it was or, {IF_NEW}"
        )
    if users.groups is not None:
        suspect = suspect | _in_training_groups(users.groups, users.keys, record)[users.test]
    return _without(users, suspect)


def _in_training_groups(groups: Tensor, keys: Tensor, record: Row) -> Tensor:
    """Bool `[n]`. A group is known by its name or, if that has changed, by most of its rows."""
    stored = record["fingerprints"]
    _, places, sizes = groups.unique(return_inverse=True, return_counts=True)
    is_known = torch.isin(keys, SeenRows.restore(stored).training)
    mostly_known: Tensor = 2 * places.bincount(is_known.double()) > sizes
    named = torch.tensor(stored.get("groups", []), dtype=torch.int64)
    return mostly_known[places] | torch.isin(groups, named)


def _without(users: SplitUsers, suspect: Tensor) -> SplitUsers:
    """`suspect` is bool, for each test user."""
    if suspect.all():
        raise InputError("the model was trained on every test user of this data")
    if not suspect.any():
        return users
    train = torch.cat([users.train, users.test[suspect]]).unique()
    return replace(users, train=train, test=users.test[~suspect])


def _may_share_rows(users: SplitUsers, record: Row) -> bool:
    """With the data that `record_of` described."""
    if "fingerprints" not in record:
        return True
    seen = SeenRows.restore(record["fingerprints"])
    return bool(torch.isin(users.keys, torch.cat([seen.training, seen.held_out])).any())


def _check_new_inputs(users: SplitUsers, record: Row) -> None:
    """Of data that shares no row with the model's own."""
    known = torch.tensor(record["fingerprints"]["of_any_order"])
    if torch.isin(_whatever_the_order(users.inputs), known).any():
        raise InputError("the inputs' columns are in another order than the model was trained on")
    if not 1 / _MOST_SCALE_CHANGE < users.input_rms / record["input_rms"] < _MOST_SCALE_CHANGE:
        raise InputError(
            f"the inputs' RMS is {users.input_rms:.2g}, but the model was trained on inputs of "
            f"{record['input_rms']:.2g}; divide them by the same scale"
        )


def _whatever_the_order(inputs: Tensor) -> Tensor:
    return fingerprints(inputs.sort(1).values)


def _check_counts(users: SplitUsers, counts: Row) -> None:
    """A row's values decide its side, so changed values show as another count on that side."""
    served, is_all = users.on_either_side, users.settings.split == "all"
    keys = users.keys[served]
    training = ~in_test_share(keys) if is_all else torch.isin(served, users.train)
    first = training[: counts["users"]]
    as_it_was = (len(first), int(first.sum()))
    without_copies = (len(keys.unique()), len(keys[training].unique()))
    is_same = (counts["users"], counts["training"]) in (as_it_was, without_copies)
    if is_all and is_same:
        raise InputError("this is the data that the model was trained on; leave out --split all")
    if not is_all and not is_same:
        raise InputError(
            "the data has changed since the model was trained, by more than rows added at its end, "
            "and a private model keeps no record of its rows, so those that were held out cannot "
            f"be told; give the data as it was or, {IF_NEW}"
        )
