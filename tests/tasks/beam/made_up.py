"""Rows of results whose numbers are chosen, on a genie's rate of 10 bit/s/Hz."""

from tests.report.support import typed


def rates(share, key="", clean=None):
    found = {f"{key}rate_ratio": share, f"{key}rate": 10 * share}
    return found if clean is None else found | rates(clean, "clean_")


def digital(eps, share, **more):
    return {"attack": "pgd", "eps": eps, "eps_db": -25.0, **rates(share, clean=0.9), **more}


def over_the_air(db, share, jammer=0.85, replay=0.8, place=(1.0, -2.5), **more):
    row = digital(10 ** (db / 20), share, eps_db=db, eps_dbm=db + 18)
    row |= rates(jammer, "jammer_") | rates(replay, "replay_")
    return row | {"attacker_x_m": place[0], "attacker_y_m": place[1], **more}


def results_of(rows, keys=None, **settings):
    """With `keys`, of a sweep."""
    settings |= {"task": "beam"} | ({"study": "", "keys": keys} if keys else {})
    return typed({"format_version": 1, "settings": settings, "environment": {}, "rows": rows})
