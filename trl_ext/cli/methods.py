"""`trl-ext methods`."""

import json

from trl_ext.errors import InputError
from trl_ext.methods import ALL_METHODS


def main(flags: list[str]) -> None:
    if flags in (["-h"], ["--help"]):
        print("usage: trl-ext methods [--json]")
    elif flags == ["--json"]:
        keys = ("data", "reference", "paper", "aliases")
        rows = [{"name": name} | {key: getattr(method, key) for key in keys} for name, method in ALL_METHODS.items()]
        print(json.dumps(rows))
    elif flags:
        raise InputError("`trl-ext methods` takes only `--json`.")
    else:
        print(f"{'name':<14}{'data':<12}{'reference':<11}paper")
        for name, method in ALL_METHODS.items():
            print(f"{name:<14}{method.data:<12}{'yes' if method.reference else 'no':<11}{method.paper}".rstrip())
