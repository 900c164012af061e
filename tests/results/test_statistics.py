"""Intervals over groups, against a closed form and by their coverage."""

import pytest
import torch
from scipy import stats

from advmimo.results.statistics import grouped_interval, mean_interval

GROUPS = torch.arange(6).repeat_interleave(torch.tensor([20, 40, 60, 80, 100, 120]))


def test_equal_groups_give_the_t_interval_of_their_means():
    values = torch.randn(5, 1).double() + 0.1 * torch.randn(5, 30)
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    groups = torch.arange(5).repeat_interleave(30)
    assert grouped_interval(values.flatten(), groups) == pytest.approx(tuple(expected))
    assert grouped_interval(values[0], groups[:30]) is None


def test_few_unequal_groups_cover_the_mean_and_the_share():
    draws = torch.randn(400, 6)[:, GROUPS] + torch.randn(400, len(GROUPS))

    def covered(intervals, truth):
        return sum(low <= truth <= high for low, high in intervals) / len(draws)

    assert 0.92 < covered((grouped_interval(each, GROUPS) for each in draws), 0) < 0.99
    assert covered((grouped_interval(each > 0, GROUPS) for each in draws), 0.5) > 0.9
    assert covered(map(mean_interval, draws), 0) < 0.4
