"""What `trl-ext data check` and `data show` say of a file."""

from itertools import islice
from typing import Any

from trl_ext.cli.data import Tokenising
from trl_ext.cli.data_text import titles_of, token_runs
from trl_ext.data.audit import audit
from trl_ext.data.convert import checked_rows
from trl_ext.data.problems import BadRows
from trl_ext.server.work.policy import Policy

SHOWN_ROWS, MOST_BAD_ROWS = 3, 200


def check(data: str, **options: Any) -> dict[str, Any]:
    Policy({}).check({"dataset_name": data, "model": options["model"]}, {})
    reading = Tokenising(**options)
    (source, task), encoder = reading.open(data), reading.encoder()
    report = audit(source, task, encoder, keeps_lists=reading.keeps_lists)
    rows = list(islice(checked_rows(task, source, BadRows(), reading.keeps_lists), SHOWN_ROWS))
    tokens = [
        {"row": row.number, "title": title, "parts": list(token_runs(sequence, encoder.tokenizer))}
        for row, encoded in (encoder.encode_each(rows, BadRows()) if encoder else ())
        for title, sequence in zip(titles_of(row, encoded), encoded.sequences, strict=True)
    ]
    bad = {"bad_row_count": len(report["bad_rows"]), "bad_rows": report["bad_rows"][:MOST_BAD_ROWS]}
    return report | bad | {"first_rows": [row.values for row in rows], "tokens": tokens}
