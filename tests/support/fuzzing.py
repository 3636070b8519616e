"""Seeded Hypothesis settings and strategies for the parser tests."""

import itertools
import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
CHUNK_SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=4)


def build_text_strategy(*fragments, max_size=8):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


def build_dict_strategy(**fields):
    """Return a strategy for dicts with any subset of `fields`."""
    return st.fixed_dictionaries({}, optional=fields)


def split_into_chunks(data, chunk_sizes):
    """Split `data` into chunks whose sizes cycle through `chunk_sizes`."""
    offsets = itertools.accumulate(itertools.cycle(chunk_sizes), initial=0)
    spans = itertools.takewhile(lambda span: span[0] < len(data), itertools.pairwise(offsets))
    return [data[start:end] for start, end in spans]
