"""What saves memory, on two real processes."""

import functools
import json
import math

import pytest

from tests.distributed.launching import launch

pytestmark = pytest.mark.distributed
EACH_BACKEND = pytest.mark.parametrize("backend", ["ddp", "zero2", "zero3", "fsdp2"])


@pytest.fixture(scope="module")
def facts_of_both(tiny, tmp_path_factory):
    @functools.cache
    def launched(backend):
        folder = tmp_path_factory.mktemp(backend)
        return folder, launch("-m", "tests.distributed.memory_worker", backend, tiny, folder, cache=folder / "cache")

    def read(backend, name):
        folder, done = launched(backend)
        assert done.returncode == 0, done.stderr[-9000:]
        return [json.loads((folder / f"{rank}.json").read_bytes())[name] for rank in (0, 1)]

    return read


@EACH_BACKEND
def test_both_recompute_what_does_not_fit_on_either(backend, facts_of_both):
    assert facts_of_both(backend, "recomputed") == [1, 1]


def test_under_fsdp_only_the_first_reads_a_policy_a_teacher_or_a_reference(facts_of_both):
    assert facts_of_both("fsdp2", "read") == [[True] * 4, [False] * 4]


@EACH_BACKEND
def test_half_precision_learns_from_ln_2_keeps_replicas_equal_and_resumes_exactly(backend, facts_of_both):
    first, second = facts_of_both(backend, "half")
    for case, facts in first.items():
        assert facts["losses"][0] == pytest.approx(math.log(2), abs=2e-3) and facts["losses"][-1] < 0.68, case
        assert len({*facts["hashes"], *second[case]["hashes"]}) == 1, case
