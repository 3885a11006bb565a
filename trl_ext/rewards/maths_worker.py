"""The program behind `maths.py`. For each line of [gold, answer], it says if gold is readable, then if they agree."""

import faulthandler
import json
import logging
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

MEMORY_BYTES = 2**31


def main(seconds: float) -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    @lru_cache(4096)
    def read(latex: str) -> list[Any]:
        # Unwrapped, 2\sqrt{2} would be read as 2.
        return parse(f"$\\boxed{{{latex}}}$", [LatexExtractionConfig()], "no_fallback", "first_match", None)

    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    read("1")  # the parser's first call is slow, and is not to count against an answer
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        gold, answer = json.loads(line)
        # Unlike math-verify's own alarm, this ends arithmetic in compiled code, even after the trainer has gone.
        faulthandler.dump_traceback_later(seconds, exit=True)
        print(bool(read(gold)), file=replies, flush=True)
        print(bool(answer and verify(read(gold), read(answer), timeout_seconds=None)), file=replies, flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(float(sys.argv[1]))
