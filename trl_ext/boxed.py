"""Read a final answer out of LaTeX's `\\boxed{}`, for data sets' solutions and for models' replies alike."""

import re

OPENING = re.compile(r"\\(?:boxed|fbox)\s*(\{|[^\s${]+)")
BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")


def last_boxed(text: str) -> str | None:
    """The content of the last `\\boxed` or `\\fbox`, or `None` if there is none or it is not closed."""
    openings = list(OPENING.finditer(text))
    if not openings:
        return None
    if openings[-1][1] != "{":  # written without braces, as in `\boxed 9`
        return openings[-1][1]
    rest, depth = text[openings[-1].end() :], 1
    for brace in BRACE_OR_ESCAPE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0 and brace.start() > 0:
            return rest[: brace.start()]
    return None
