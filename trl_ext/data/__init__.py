"""Files and data sets, to checked examples, to token sequences."""

from trl_ext.data.mixing import mix
from trl_ext.data.sources import load_dataset

__all__ = ["load_dataset", "mix"]
