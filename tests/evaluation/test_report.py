from html.parser import HTMLParser

import pytest

from tests.commands import fails, run
from tests.text import user
from tests.training import trained
from trl_ext.evaluation.diagnosis import diagnose

HOSTILE = '<img src=x onerror="alert(1)"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def test_a_page_has_curves_and_warnings_and_keeps_text_as_text(tmp_path, capsys):
    def constant(completions, **_):
        return [1.0] * len(completions)

    trained("GRPO", tmp_path, [{"prompt": [user(HOSTILE)]}] * 4, reward_funcs=constant, log_completions=True)
    warnings = " ".join(run(capsys, "report", tmp_path)["warnings"])
    assert "learnt nothing" in warnings and "Rewards never vary" in warnings
    page = Page(tmp_path / "report.html")
    assert HOSTILE in page.text and "polyline" in page.tags
    assert not page.tags & {"img", "script", "link"} and not page.attributes & {"src", "href"}


@pytest.mark.parametrize(
    ("curves", "words"),
    [
        ({"logps/chosen": [-50, -60, -90, -200]}, "collapsing"),
        ({"logps/chosen": [-50, -52, -51, -55]}, None),
        ({"completions/mean_length": [50, 70, 90, 120], "reward": [0.3] * 4}, "only grow longer"),
        ({"completions/mean_length": [50, 70, 90, 120], "reward": [0.3, 0.4, 0.5, 0.6]}, None),
        ({"frac_reward_zero_std": [0, 0.5, 1, 1]}, "no longer vary"),
        ({"eval_loss": [2, 1, 1.2, 1.5]}, "since step 1"),
    ],
)
def test_warnings(curves, words):
    lines = [{"step": step} | {name: values[step] for name, values in curves.items()} for step in range(4)]
    assert [words in warning for warning in diagnose({}, lines, {})] == [True] * bool(words)


def test_a_runs_own_warnings_are_shown():
    assert diagnose({"status": "completed", "warnings": ["It learnt nothing."]}, [], {}) == ["It learnt nothing."]


def test_a_folder_with_no_run_or_a_newer_one(tmp_path, capsys):
    assert "holds no run" in fails(capsys, "report", tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}', encoding="utf-8")
    assert "newer trl-ext" in fails(capsys, "report", tmp_path)
