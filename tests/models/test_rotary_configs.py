"""Rotary settings as people write them, in old and new spellings."""

import shutil

import pytest

from raysharded.models.config import modernize
from raysharded.models.registry import describe
from tests import support

BASE = {"rope_theta": 1e6}
DEFAULT = BASE | {"rope_type": "default"}
ORIGINAL = {"original_max_position_embeddings": 256}
STRETCH = {"factor": 4.0} | ORIGINAL
YARN = STRETCH | {"rope_type": "yarn"}
OLD_YARN = STRETCH | {"type": "yarn"}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SPELLINGS = {
    "scaling added": {"rope_parameters": DEFAULT, "rope_scaling": YARN},
    "scaling added, old key": {"rope_parameters": DEFAULT, "rope_scaling": OLD_YARN},
    "old key inside": {"rope_parameters": DEFAULT | OLD_YARN},
    "all old": BASE | {"rope_parameters": None, "rope_scaling": OLD_YARN},
    "base outside": BASE | {"rope_parameters": YARN, "rope_scaling": None},
    "stale base outside": {"rope_theta": 1e4, "rope_parameters": DEFAULT, "rope_scaling": YARN},
    "another scaling replaced": {"rope_parameters": BASE | LINEAR, "rope_scaling": YARN},
    "factor changed": {
        "rope_parameters": BASE | YARN | {"factor": 2.0},
        "rope_scaling": {"factor": 4.0},
    },
    "stale scaling": {"rope_parameters": BASE | YARN, "rope_scaling": {"rope_type": "default"}},
}


def with_config(tiny, tmp_path, **changes):
    folder = shutil.copytree(tiny, tmp_path / "model")
    support.edit_json(folder / "config.json", **changes)
    return folder


@pytest.fixture(scope="module")
def yarn_logits(tiny, tmp_path_factory):
    folder = with_config(tiny, tmp_path_factory.mktemp("yarn"), rope_parameters=BASE | YARN)
    return support.oracle_logits(support.load_oracle(folder), support.random_prompt(40))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_keeps_the_base_and_the_scaling(tiny, tmp_path, yarn_logits, spelling):
    with support.load_in_process(with_config(tiny, tmp_path, **SPELLINGS[spelling])) as model:
        assert (model.logits(support.random_prompt(40)) - yarn_logits).abs().max() < 1e-3
        assert model.max_context == 1024


@pytest.mark.parametrize(
    ("kind", "original", "default", "longest"),
    [
        ("linear", None, 256, 2048),
        ("linear", 128, 1024, 1024),
        ("yarn", None, 256, 2048),
        ("yarn", 32, 256, 256),
        ("dynamic", None, 2048, 2048),
    ],
)
def test_only_a_stated_length_is_multiplied(tiny, tmp_path, kind, original, default, longest):
    scaling = {"type": kind, "factor": 8.0}
    scaling |= {"original_max_position_embeddings": original} if original else {}
    with support.load_in_process(with_config(tiny, tmp_path, rope_scaling=scaling)) as model:
        assert model.max_context == default
    config = support.llama_config().to_dict() | {"rope_scaling": scaling}
    assert describe(modernize(config), "").longest_context == longest
