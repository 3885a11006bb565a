from itertools import combinations

import numpy as np
import pytest

from trl_ext.evaluation.ranking import rank, ranking_table, verdict
from trl_ext.evaluation.statistics import difference, estimate, pass_at, seed_margin


def test_wilsons_interval_has_its_textbook_values():
    figure = estimate([1] * 81 + [0] * 182 + [None], is_share=True)  # Newcombe 1998, the first example
    assert (figure["low"], figure["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (figure["rows"], figure["missing"]) == (263, 1)
    assert estimate([0] * 20, is_share=True)["high"] == pytest.approx(0.1611, abs=1e-4)


def test_the_bootstrap_agrees_with_the_normal_interval():
    values = np.random.default_rng(0).normal(3, 2, 400)
    figure = estimate(values.tolist())
    assert figure["high"] - figure["low"] == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.05)


def test_the_sign_flip_test_is_the_sign_test_on_wins_and_losses():
    assert difference([1] * 9 + [0], [0] * 9 + [1])["p_value"] == pytest.approx(22 / 1024, abs=0.006)
    assert difference([1, 1], [1, 1])["within_noise"]


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    subsets = list(combinations([1, 1, 0, 0, 0, 0, 0], 3))
    assert pass_at(3, 2, 7) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def rows_of(values):
    return [{"measures": {"reward": value}, "base_measures": {"reward": 0.0}} for value in values]


def test_a_ranking_tells_noise_from_a_gap():
    rng = np.random.default_rng(0)
    results = {name: [rows_of(rng.normal(mean, 1, 50))] for name, mean in {"a": 3, "b": 3.05, "c": 1}.items()}
    ranking = rank(results, "reward")
    assert [entry["label"] for entry in ranking[2:]] == ["c", "base"]
    assert [entry["against_best"]["within_noise"] for entry in ranking[1:]] == [True, False, False]
    assert "is within noise" in verdict({"ranking": ranking, "rank_by": "reward", "seeds": [1]})


def compared(**means):
    ranking = rank({name: [rows_of([mean] * 30)] for name, mean in means.items()}, "reward")
    return {"ranking": ranking, "rank_by": "reward", "seeds": [1, 2]}


@pytest.mark.parametrize(
    ("means", "words"),
    [
        ({"b": 0.0, "a": 0.0}, "No method beat the base on reward: a and b tie with it."),
        ({"b": 0.1 + 0.2, "a": 0.3}, "a and b tie for the lead on reward, and every other gap is beyond noise."),
        ({"b": 0.0, "a": 1.0}, "a leads on reward, and every gap is beyond noise."),
    ],
)
def test_ties_are_ties_in_any_order(means, words):
    typed, backwards = compared(**means), compared(**dict(reversed(means.items())))
    assert verdict(typed) == words and ranking_table(typed) == ranking_table(backwards)
    assert any("tie" in row for row in ranking_table(typed))


def test_figures_that_differ_look_different():
    _, first, second, _ = ranking_table(compared(a=10.81, b=10.77))
    assert [first[1].split()[0], second[1].split()[0], second[2]] == ["10.81", "10.77", "-0.040"]
    assert ranking_table(compared(a=1.00002, b=1.0))[2][2] == "-0.00002"


def test_seeds_that_disagree_make_a_gap_noise():
    results = {"a": [rows_of([5.0] * 30), rows_of([1.0] * 30)], "b": [rows_of([2.0] * 30)] * 2}
    assert rank(results, "reward")[1]["against_best"]["within_noise"]


def test_rows_with_one_prompt_count_as_one():
    rows = [row | {"prompt": f"why {number // 10}"} for number, row in enumerate(rows_of([1.0] * 30))]
    assert rank({"a": [rows]}, "reward")[0]["against_base"]["within_noise"]
    assert not rank({"a": [rows_of([1.0] * 30)]}, "reward")[0]["against_base"]["within_noise"]


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.706), (4, 3.182), (11, 2.228)])
def test_the_margin_of_seeds_is_students(seeds, t):
    values = list(range(seeds))
    assert seed_margin([values, [0.0]]) == pytest.approx(t * np.std(values, ddof=1) / seeds**0.5, rel=0.01)
