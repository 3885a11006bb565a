"""Read rows as every trainer and command does."""

from trl_ext.data import load_dataset
from trl_ext.data.convert import checked_rows
from trl_ext.data.problems import BadRows


class _Raising(BadRows):
    def add(self, where, error):
        error.args = (f"{where}: {error}",)
        raise error


def read(data, task, **options):
    """The checked rows. The first bad one raises."""
    return list(checked_rows(task, load_dataset(data, **options), _Raising()))


def examples(data, task, **options):
    return [row.values for row in read(data, task, **options)]


def checked(row, task, **options):
    (values,) = examples([row], task, **options)
    return values
