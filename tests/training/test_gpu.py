"""Training on the GPU: the 16-bit paths against float32, and memory against the plan."""

import threading

import pytest
import torch

from tests import support
from tests.checkpoint.packers import Packing, pack_folder
from tests.models.families import FAMILIES
from tests.support import greedy, load_in_process, load_oracle, save_llama
from tests.training import reference
from tests.training.reference import random_rows, read_log, with_adapter

pytestmark = pytest.mark.gpu

SHAPE = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "initializer_range": 0.05,
    "max_position_embeddings": 512,
}
ROWS = random_rows(14, longest=300)
RUN = {"steps": 10, "batch_size": 4, "lr": 1e-3}


@pytest.mark.parametrize(
    ("family", "packing"),
    [
        ("mistral", Packing("gptq", group=32, order="own")),
        ("qwen3", Packing("awq", group=32)),
        ("mixtral", Packing("early")),
        ("falcon 7b", Packing("int8")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_16_bit_losses_follow_pefts_in_float32(tmp_path, family, packing):
    folder = save_llama(tmp_path / "model", **SHAPE | FAMILIES[family])
    dense, expected = pack_folder(folder, packing), None
    for dtype, kernels in (("bfloat16", "auto"), ("float16", "auto"), ("float16", "torch")):
        output, options = (
            tmp_path / f"{dtype}-{kernels}",
            {"max_batch": 1, "kv_memory": "16MiB", "cuda_graphs": False},
        )
        with load_in_process(folder, stages=2, dtype=dtype, kernels=kernels, **options) as model:
            if expected is None:
                model.finetune(ROWS, tmp_path / "start", steps=1, lr=0)
                oracle = with_adapter(load_oracle(dense), tmp_path / "start", trainable=True)
                expected = reference.train(oracle, ROWS, **RUN)
            losses = model.finetune(ROWS, output, **RUN).losses
        print(dtype, kernels, max(abs(a - b) for a, b in zip(losses, expected[0], strict=True)))
        assert losses == pytest.approx(expected[0], abs=3e-2 if dtype == "bfloat16" else 1e-2)
        assert [entry["grad_norm"] for entry in read_log(output)] == pytest.approx(
            expected[1], 0.05
        )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_real_shape_trains_and_generates_within_its_budget(tmp_path, kernels):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    config = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}
    support.llama_config(num_hidden_layers=3, **shape, **config).save_pretrained(tmp_path)
    options = {"quantize": "int4", "dtype": "float16", "random_weights": True, "kernels": kernels}
    rows = [{"input_ids": support.random_prompt(2048, seed)} for seed in range(2)]
    torch.cuda.empty_cache()
    with load_in_process(tmp_path, gpu_memory=6.5, step_tokens=2048, **options) as model:
        runtime, prompts, done = (
            model._runtime,
            [support.random_prompt(2000)] * 2,
            threading.Event(),
        )
        [before], answers, pools = model.generate(prompts[:1], greedy(1)), [], []

        def ask():
            while not done.is_set():
                answers.extend(model.generate(prompts, greedy(8)))

        (asking := threading.Thread(target=ask)).start()
        try:
            settings = {"on_step": lambda _: pools.append(runtime.plan.limits.pools.blocks)}
            model.finetune(
                rows, tmp_path / "out", name="new", steps=4, lr=1e-3, lora_dropout=0.1, **settings
            )
            assert asking.is_alive()
        finally:
            done.set()
            asking.join()
        assert max(pools) < runtime.engine.scheduler.cache.size == runtime.plan.limits.pools.blocks
        assert {answer.token_ids[0] for answer in answers} == set(before.token_ids)
        tuned, base = (model.logits(prompts[0][:8], adapter=name) for name in ("new", None))
        assert support.relative_error(tuned, base) > 1e-2
