"""Rollouts on the GPU: they replay CUDA graphs, which see each update without a new capture."""

import pytest

from raysharded.stage.cuda_graphs import CudaGraphs
from raysharded.stage.model_runner import ModelRunner
from tests.models.families import FAMILIES
from tests.support import load_in_process, save_llama
from tests.training.reference import read_log
from tests.training.rewarded import RUN

pytestmark = pytest.mark.gpu


def is_low(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize(
    ("family", "targets", "room"),
    [
        ("qwen3", "all-linear", {"max_lora_rank": 8}),
        ("mixtral", "all", {"max_expert_lora_rank": 32}),
    ],
)
def test_graphs_follow_the_updates(tmp_path, monkeypatch, family, targets, room):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    folder = save_llama(tmp_path / "model", **shape | FAMILIES[family], initializer_range=0.05)
    captures, replays, counts = [], [], []

    def count(owner, name, calls):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (calls.append(name), plain(*given))[1])

    count(ModelRunner, "_capture", captures)
    count(CudaGraphs, "replay", replays)
    run = RUN | {"steps": 10, "num_generations": 16, "target_modules": targets, "lr": 5e-3}
    options = {"stages": 2, "dtype": "bfloat16", "max_batch": 32, "kv_memory": "64MiB"}
    with load_in_process(folder, max_adapters=3, **options, **room) as model:
        model.finetune(
            [{"prompt": f"{letter} then"} for letter in "abcd"],
            tmp_path / "out",
            reward=is_low,
            on_step=lambda _: counts.append((len(captures), len(replays))),
            **run,
        )
    rewards = [entry["reward"] for entry in read_log(tmp_path / "out")]
    assert rewards[-1] > rewards[0] + 0.15
    assert counts[-1][0] == counts[0][0] and counts[-1][1] > counts[0][1]
