"""The program inside the sandbox. It uses the standard library alone."""

import json
import os
import resource
import sys
import types


def main() -> None:
    job = json.load(sys.stdin)
    for name, limit in job["limits"].items():
        kind = getattr(resource, name)
        allowed = resource.getrlimit(kind)[1]
        limit = limit if allowed == resource.RLIM_INFINITY else min(limit, allowed)
        resource.setrlimit(kind, (limit, limit))
    report, nowhere = os.dup(1), os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    run, write = exec, os.write  # the solution may replace these
    module = sys.modules["solution"] = types.ModuleType("solution")  # so that its `__main__` block does not run
    tests = compile(job["tests"], "tests", "exec")
    write(report, b"\0")
    run(job["solution"], module.__dict__)
    module.__name__ = "__main__"  # tests in such a block must run
    run(tests, module.__dict__)
    write(report, job["token"].encode())


if __name__ == "__main__":
    main()
