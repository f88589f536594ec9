"""What every family that takes images must do. A family's tests subclass `VisionConformance`."""

import json
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import pytest
import torch

from raysharded.config import LoadOptions
from raysharded.engine.streams import gather, stream
from raysharded.launch import Launcher
from raysharded.stage.inputs import upload
from raysharded.tokenization.images import PromptImage
from tests import flaky, support
from tests.engine.test_running_ahead import feed_back
from tests.models.conformance import TOLERANCE, save_random
from tests.planning.test_memory import traced
from tests.steps import propose_with
from tests.support import greedy, load_in_process

TEXT_TOKENS = 150


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[PromptImage, ...]


def random_pixels(size, seed):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def make_prompt(image_format, *parts):
    """A part is a number of text tokens, or an image's pixels. Equal parts give equal tokens."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += support.random_prompt(part, part, TEXT_TOKENS)
            continue
        size, pixels = part.shape[:2], part.tobytes()
        own, embedded = image_format.tokens(*size)
        digest = blake2b(repr(size).encode() + pixels).digest()
        images.append(
            PromptImage(len(tokens) + embedded.start, len(embedded), *size, pixels, digest)
        )
        tokens += own
    return Prompt(tokens, tuple(images))


def format_of(model):
    return model._runtime.plan.vision.tower.image_format


def logits(model, prompt):
    with model._runtime.asking_logits(prompt.tokens, None, prompt.images) as answer:
        return torch.from_numpy(answer.result(120))


def generate(model, prompts, count):
    """Only text: transformers would take an image's token in the answer for a part of an image."""
    runtime = model._runtime
    others = dict.fromkeys(range(TEXT_TOKENS, runtime.checkpoint.spec.vocab_size), -100)
    sampling = greedy(count, logprobs=0, logit_bias=others)
    starters = [runtime.starter(p.tokens, sampling, images=p.images) for p in prompts]
    outputs = dict(gather(list(stream(runtime.engine, starters))))
    return [outputs[index] for index in range(len(prompts))]


def count_encodings(model):
    """A list that gains an entry whenever the tower runs."""
    calls = []
    tower = model._runtime.executor.stages[0]._encoder.tower
    tower.register_forward_hook(lambda *_: calls.append(None))
    return calls


def assert_tower_within_plan(folder, device, **options):
    """With the largest image, square and thin."""
    launcher = Launcher(LoadOptions(model=folder, vision=True, quantize="none", **options))
    [planned] = launcher.plan().stages
    vision, config = planned.config.vision, planned.config
    measure = traced if device.type == "cpu" else _traced_on_gpu
    tower, held, _ = measure(lambda: vision.loaded(config.spec, device, config.dtype))
    assert held == pytest.approx(planned.tower_weight_bytes, rel=0.02, abs=1024)
    sizes = [vision.tower.image_format.resize(*size) for size in ((9000, 9000), (600, 60000))]
    with torch.inference_mode():
        tower(torch.tensor(random_pixels(sizes[0], 0), device=device))  # cuBLAS takes its own.
        peak = max(
            measure(lambda s=s: tower(torch.tensor(random_pixels(s, 0), device=device)))[2]
            for s in sizes
        )
    threads = torch.get_num_threads() if device.type == "cpu" else 0
    scratch = tower.scratch_bytes(vision.max_tokens, config.dtype.itemsize, threads)
    print(f"tower: peak {peak / 2**20:.1f} MiB, planned {scratch / 2**20:.1f} MiB")
    assert 0.3 * scratch < peak <= scratch < planned.tower_workspace_bytes


def _traced_on_gpu(action):
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    torch.cuda.reset_peak_memory_stats()
    result, stats = action(), torch.cuda.memory_stats()
    return result, *(stats[f"requested_bytes.all.{x}"] - before for x in ("current", "peak"))


class VisionConformance:
    settings: dict
    """A multimodal config with a context of at least 300. Its image tokens are past the text's."""
    processor: dict
    """For preprocessor_config.json."""
    sizes: list[tuple[int, int]]
    """Of three resized images of 6 to 40 tokens. The first has more than 16, and is not square."""

    @staticmethod
    def oracle_inputs(images, image_format):
        """transformers' arguments for these uint8 tensors of [height, width, 3]."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def saved(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        oracle = save_random(folder, cls.settings)
        (folder / "preprocessor_config.json").write_text(json.dumps(cls.processor))
        return folder, oracle

    def prompts(self, model):
        """With one image, with several, and with none."""
        a, b, c = (random_pixels(size, seed) for seed, size in enumerate(self.sizes))
        parts = [(21, a, 9), (2, b, 1, c, 19, a, 1), (23,)]
        return [make_prompt(format_of(model), *each) for each in parts]

    def short_step(self, model_folder):
        """Too short for the first image, unless that must be whole."""
        tower = Launcher(LoadOptions(model=model_folder)).checkpoint.vision.tower
        lengths = (len(tower.image_format.tokens(*size)[1]) for size in self.sizes)
        return max(lengths) if tower.bidirectional else 11

    def expected(self, model, oracle, prompt, answer=()):
        ids = torch.tensor([[*prompt.tokens, *answer]])
        inputs = {"input_ids": ids}
        if prompt.images:
            pixels = [
                torch.tensor(np.frombuffer(x.pixels, np.uint8)).view(x.height, x.width, 3)
                for x in prompt.images
            ]
            inputs |= self.oracle_inputs(pixels, format_of(model))
            inputs["mm_token_type_ids"] = types = torch.zeros_like(ids)
            for image in prompt.images:
                types[0, image.start : image.stop] = 1
        inputs = {name: tensor.to(oracle.device) for name, tensor in inputs.items()}
        return oracle(**inputs).logits[0].float().cpu()

    def errors(self, model, oracle, prompts, count=6):
        """Of greedy tokens' log-probabilities in a batch, and of choosing those tokens."""
        errors = []
        for prompt, output in zip(prompts, generate(model, prompts, count), strict=True):
            table = self.expected(model, oracle, prompt, output.token_ids[:-1])[-count:]
            theirs = table.log_softmax(-1)[range(count), output.token_ids]
            ours = torch.tensor([entry.logprob for entry in output.logprobs])
            missed = table[:, :TEXT_TOKENS].amax(-1) - table[range(count), output.token_ids]
            errors.append(torch.maximum((ours - theirs).abs(), missed))
        return torch.cat(errors)

    @pytest.mark.parametrize("chunked", [False, True])
    def test_images_match_transformers(self, saved, chunked):
        step_tokens = self.short_step(saved[0]) if chunked else 256
        with load_in_process(saved[0], stages=2, step_tokens=step_tokens) as model:
            prompts, calls = self.prompts(model), count_encodings(model)
            for prompt in prompts:
                error = (logits(model, prompt) - self.expected(model, saved[1], prompt)).abs().max()
                assert error < TOLERANCE
            assert len(calls) <= sum(len(prompt.images) for prompt in prompts)
            model._runtime.engine.scheduler.cache.reset_prefix_cache()
            assert self.errors(model, saved[1], prompts).max() < TOLERANCE

    def test_only_the_same_image_is_taken_from_the_prefix_cache(self, saved):
        with load_in_process(saved[0], stages=2) as model:
            scheduler, encoder = model._runtime.engine.scheduler, model._runtime.executor.stages[0]
            image, other = random_pixels(self.sizes[0], 0), random_pixels(self.sizes[0], 1)
            first = make_prompt(format_of(model), 21, image, 40)

            def cached(prompt):
                before = scheduler.cached_tokens
                assert self.errors(model, saved[1], [prompt], count=3).max() < TOLERANCE
                return scheduler.cached_tokens - before

            assert cached(first) == 0
            encoder._encoder._kept.clear()
            calls = count_encodings(model)
            assert cached(first) >= first.images[0].stop and not calls
            assert cached(make_prompt(format_of(model), 21, other, 40)) <= 16
            before = scheduler.cached_tokens
            generate(model, [first._replace(images=())], 1)
            assert scheduler.cached_tokens - before <= 16
            # In these, a block or a step ends just after the image.
            for after in (1, 2, 3, 1):
                cached(
                    make_prompt(format_of(model), 34 + -first.images[0].length % 16, image, after)
                )

    def test_images_after_preemption(self, saved):
        with load_in_process(saved[0], stages=2, max_context=80) as model:
            engine = model._runtime.engine
            images = (random_pixels(self.sizes[0], seed) for seed in range(2))
            prompts = [make_prompt(format_of(model), 2, image, 2) for image in images]
            blocks = 2 * -(-len(prompts[0].tokens) // 16) + 1
            plan, pools = engine.active.plan, engine.active.plan.limits.pools
            smaller = pools._replace(full=blocks, window=pools.window)
            engine.adopt(engine.active.executor, support.with_pools(plan, smaller))
            assert self.errors(model, saved[1], prompts, count=20).max() < TOLERANCE
            assert engine.scheduler.preemptions

    def test_draft_tokens_after_images(self, saved, monkeypatch):
        with load_in_process(saved[0], stages=2, speculate=3) as model:
            prompts = self.prompts(model)
            pairs = zip(prompts, generate(model, prompts, 10), strict=True)
            known = {tuple(p.tokens[:3]): p.tokens + output.token_ids for p, output in pairs}

            def propose(tokens, room):
                """None, some or all of them are right."""
                right = known[tuple(tokens[:3])][len(tokens) :][: len(tokens) % 5]
                return [*right, 7, 7, 7][: min(room, 3)]

            propose_with(monkeypatch, propose)
            assert self.errors(model, saved[1], prompts, count=10).max() < TOLERANCE
            engine = model._runtime.engine
            assert 0 < engine.accepted_draft_tokens < engine.draft_tokens

    @pytest.mark.parametrize(("pp_rank", "step"), [(0, 3), (1, 9)])
    def test_images_after_a_lost_stage(self, saved, monkeypatch, pp_rank, step):
        flaky.hurry(monkeypatch)
        options = {"stages": 2, "step_timeout": 60, "step_tokens": self.short_step(saved[0])}
        with flaky.load_flaky(saved[0], **options) as model:
            workers, engine = flaky.parts(model)
            workers.hazard = flaky.nth(step, "step", pp_rank)
            assert self.errors(model, saved[1], self.prompts(model)).max() < TOLERANCE
            assert engine.losses == 1

    def test_images_with_async_scheduling_and_the_inputs_of_graphs(self, saved, monkeypatch):
        followers, as_graphs = feed_back(monkeypatch), []

        def like_a_graph(batch, *given):
            if batch.step.grid_positions is not None or batch.step.last_visible is not None:
                return upload(batch, *given)
            as_graphs.append(batch.lengths.max())
            return upload(batch, *given, by_tokens=True)

        with load_in_process(saved[0], stages=2, step_tokens=self.short_step(saved[0])) as model:
            monkeypatch.setattr("raysharded.stage.model_runner.upload", like_a_graph)
            longer = make_prompt(format_of(model), 3, random_pixels(self.sizes[0], 0), 60)
            for prompts in (self.prompts(model), [longer]):
                assert self.errors(model, saved[1], prompts).max() < TOLERANCE
        assert followers and max(as_graphs) > 1

    def test_images_with_an_int8_cache(self, saved):
        with load_in_process(saved[0], kv_dtype="int8") as model:
            assert self.errors(model, saved[1], self.prompts(model)[:2]).median() < 0.03

    @pytest.mark.parametrize(
        ("cores", "dtype"), [(1, "float32"), (32, "float32"), (32, "bfloat16")]
    )
    def test_the_tower_stays_within_its_plan(self, saved, cores, dtype, monkeypatch, request):
        monkeypatch.setattr("raysharded.launch.usable_cores", lambda: list(range(cores)))
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(cores)
        assert_tower_within_plan(saved[0], torch.device("cpu"), dtype=dtype, num_gpus=0)

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        ("dtype", "kv_dtype"), [("bfloat16", "auto"), ("float16", "auto"), ("bfloat16", "int8")]
    )
    def test_images_on_the_fast_path(self, saved, dtype, kv_dtype):
        """The second round's prompts are short after their cached prefixes, and replay graphs."""
        options = {"dtype": dtype, "kv_dtype": kv_dtype, "speculate": 3}
        with load_in_process(saved[0], stages=2, **options) as model:
            assert all(stage._graphs for stage in model._runtime.executor.stages)
            image = random_pixels(self.sizes[0], 0)
            prompts = [*self.prompts(model)[:2], make_prompt(format_of(model), 3, image, 40)] * 2
            outputs = generate(model, prompts[:3], 30) + generate(model, prompts[3:], 30)
            assert model._runtime.engine.scheduler.cached_tokens
            rounded = type(saved[1]).from_pretrained(
                saved[0], dtype=getattr(torch, dtype), attn_implementation="eager"
            )
            rounded.requires_grad_(False).to(support.DEVICE)
            ours, theirs = [], []
            for prompt, output in zip(prompts, outputs, strict=True):
                tokens = output.token_ids
                truth, other = (
                    self.expected(model, m, prompt, tokens[:-1])[-30:].log_softmax(-1)[
                        range(30), tokens
                    ]
                    for m in (saved[1], rounded)
                )
                ours.append(torch.tensor([entry.logprob for entry in output.logprobs]) - truth)
                theirs.append(other - truth)
        # Medians, since a near tie in a router may go either way.
        ratio = torch.cat(ours).abs().median() / torch.cat(theirs).abs().median()
        print(f"error over transformers' error: {ratio:.2f}")
        assert ratio <= (3 if kv_dtype == "int8" else 2)
