import pytest

from tests.commands import write_jsonl
from tests.text import assistant
from trl_ext.server.tables import RowQuery, read_page

ROWS = [
    {"step": step, "reward": reward, "completion": [assistant(text)]}
    for step, (reward, text) in enumerate([(0.5, "Ärger"), (None, "b"), (2, "c"), (-1, "ärger"), (0.5, "e")])
]


@pytest.mark.parametrize(
    ("query", "steps", "total"),
    [
        ({"limit": 2}, [3, 4], 5),
        ({"limit": 2, "offset": 1}, [1, 2], 5),
        ({"limit": 2, "offset": 4, "order": "newest"}, [0], 5),
        ({"offset": 2**70, "order": "newest"}, [], 5),
        ({"order": "best"}, [2, 0, 4, 3, 1], 5),
        ({"order": "worst", "offset": 3}, [2, 1], 5),
        ({"search": "ÄRG"}, [0, 3], 2),
        ({"search": "assistant"}, [], 0),
        ({"step": 0}, [0], 1),
    ],
)
def test_a_page_of_a_growing_file(tmp_path, query, steps, total):
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    path.write_bytes(path.read_bytes() + b'{"step": 5, "rew')
    page = read_page(path, RowQuery(**query))
    assert ([row["step"] for row in page["rows"]], page["total"]) == (steps, total)
