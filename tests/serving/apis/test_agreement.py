from concurrent.futures import ThreadPoolExecutor
from functools import partial

from raysharded.config import ServeOptions
from raysharded.serving.backend.agreement import agree_on_weights
from tests.serving.servers import MemoryNotes


def test_replicas_take_the_least_exact_form_that_any_of_the_first_needs():
    agree = partial(
        agree_on_weights, MemoryNotes(), ServeOptions(model="a", replicas=2, max_replicas=3)
    )
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(agree, (0, 1), ("none", "int8"))) == ["int8"] * 2
    assert agree(2, "nf4") == agree(0, "none") == "int8"


def test_a_replica_that_never_comes_is_not_waited_for():
    options = ServeOptions(model="a", replicas=2, placement_timeout=0)
    assert agree_on_weights(MemoryNotes(), options, 1, "none") == "none"
