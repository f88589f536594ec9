"""A table that is read from disk as steps need it, against the loaded one and transformers."""

import copy
import errno
import os
import shutil
from dataclasses import replace

import psutil
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file, save_file

from raysharded import InputError, StageError
from raysharded.checkpoint import loader, mapped_table
from raysharded.checkpoint.formats.ggml import BLOCKS, ENCODINGS
from raysharded.checkpoint.formats.settings import Settings
from raysharded.checkpoint.locate import Source
from raysharded.checkpoint.mapped_table import MappedTable
from raysharded.checkpoint.storage import Storage
from raysharded.checkpoint.survey import _join_shards, survey_tensors
from raysharded.checkpoint.tensors import TensorFiles
from raysharded.config import LoadOptions
from raysharded.engine import local
from raysharded.kernels.reference.matmul import quantized_embedding
from raysharded.launch import Launcher
from raysharded.layers.ngram_embedding import NgramEmbedding
from raysharded.layers.weights import TensorSpec
from raysharded.stage.model_runner import ModelRunner
from tests.checkpoint import test_gguf_families
from tests.checkpoint.gguf_models import FAMILIES, mixed_types
from tests.checkpoint.packers import Packing, pack_linear
from tests.models.conformance import PROMPTS, assert_matches, save_random
from tests.models.test_qwen4 import MIXTURE
from tests.planning.test_memory import traced
from tests.support import greedy, load_in_process
from tests.training import reference

CPU = torch.device("cpu")
TABLE = TensorSpec("x.weight", (320, 160), is_table=True, on_host=True, may_be_packed=True)
CUTS = [7, 8, 200]
SETTINGS = MIXTURE | {"model_type": "qwen4_moe_text"}


def random_table(shape=TABLE.shape):
    return torch.randn(shape, generator=torch.manual_seed(0))


def save_in_shards(folder, stored, save=save_file):
    """As transformers does: only `weight` is cut. Here each shard has a file of its own."""
    tensors = {f"x.{suffix}": tensor.contiguous() for suffix, tensor in stored.items()}
    shards = tensors.pop("x.weight").tensor_split(CUTS) if "weight" in stored else ()
    files = [{f"x.shard_{index}.weight": x.clone()} for index, x in enumerate(shards)] + [tensors]
    for index, file in enumerate(files):
        save(file, folder / f"part-{index}")


def weights_in(folder, settings=None, spec=TABLE, dtype=torch.float32):
    files = TensorFiles.open(Source("", folder), [path.name for path in folder.iterdir()])
    _join_shards(spec.name, files.entries)
    files, formats = survey_tensors([spec], files, settings or Settings())
    weights = loader.FileWeights(files, None, Storage(formats, "", ""), CPU, dtype)
    weights._share_with_head = lambda spec, table: None  # There is no model.
    return weights


def loaded_rows(weights, spec, rows):
    table = weights.table(spec)
    if isinstance(table, torch.Tensor):
        return table[rows]
    return quantized_embedding(table, rows, weights.dtype)


def assert_gives_the_loaded_rows(weights, spec=TABLE):
    """Returns them all."""
    mapped, every = weights.mapped_table(spec), torch.arange(spec.shape[0])
    repeated = torch.randint(len(every), (700,), generator=torch.manual_seed(0))
    for rows in (every[-1:], repeated[:16], repeated, every):
        found = mapped(rows)
        assert found.dtype == weights.dtype
        assert found.equal(loaded_rows(weights, spec, rows))
    return found


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(mapped_table, "_CHUNK_ROWS", 150)


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dense_shards(tmp_path, stored, save):
    save_in_shards(tmp_path, {"weight": (table := random_table().to(stored))}, save)
    rows = assert_gives_the_loaded_rows(weights_in(tmp_path, dtype=torch.bfloat16))
    assert rows.equal(table.bfloat16())


@pytest.mark.parametrize(
    "packing",
    [
        Packing("autofp8", 8, rows=-1),
        Packing("fp8", 8, rows=-1),
        Packing("fbgemm", 8),
        Packing("fp8", 8, 128, rows=128),
        Packing("mxfp8", 8, 32),
        Packing("ct-int8", 8, 32, rows=48),
        Packing("ct-symmetric", 4, 32),
        Packing("ct-symmetric", 3, 32, order="own"),
        Packing("nvfp4", 4, 16),
        Packing("ct-nvfp4", 4, 16),
        Packing("mxfp4", 4, 32),
        Packing("ct-mxfp4", 4, 32),
        Packing("int8", 8),
    ],
    ids=lambda x: f"{x.kind}-{x.bits}-{x.rows}x{x.group}",
)
def test_packed_forms(tmp_path, packing):
    stored, expected = pack_linear("x", random_table(), packing)
    save_in_shards(tmp_path, stored)
    settings = Settings(packing.kind, packing.bits, packing.group, packing.rows)
    weights = weights_in(tmp_path, settings)
    assert weights._storage.can_map(TABLE)
    torch.testing.assert_close(assert_gives_the_loaded_rows(weights), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("kind", ENCODINGS)
def test_gguf_types(tmp_path, kind):
    spec, (values, size) = replace(TABLE, shape=(160, 256)), BLOCKS[kind]
    blocks = torch.randint(256, (160, 256 // values * size), generator=torch.manual_seed(0)).byte()
    blocks &= 0xBF  # No scale is then infinite.
    save_in_shards(tmp_path, {f"ggml_{kind}": blocks})
    rows = assert_gives_the_loaded_rows(weights_in(tmp_path, spec=spec), spec)
    expected = quants.dequantize(blocks.numpy(), GGMLQuantizationType[kind])
    torch.testing.assert_close(rows, torch.from_numpy(expected))


@pytest.mark.parametrize("kind", ["early", "gptq", "awq", "ct"])
def test_forms_whose_rows_share_words_are_refused(tmp_path, kind):
    packing = Packing(kind, 4, -1 if kind == "early" else 32)
    save_in_shards(tmp_path, pack_linear("x", random_table(), packing)[0])
    weights = weights_in(tmp_path, Settings(kind, 4, packing.group))
    assert not weights._storage.can_map(TABLE)
    with pytest.raises(InputError, match=r"part-0 is in a .* cannot be read from disk one by one"):
        weights.mapped_table(TABLE)


@pytest.mark.parametrize("is_old", [True, False])
def test_pickles_without_plain_rows_are_refused(tmp_path, is_old):
    table = random_table() if is_old else random_table().T.contiguous().T
    torch.save({"x.weight": table}, tmp_path / "x.bin", _use_new_zipfile_serialization=not is_old)
    with pytest.raises(InputError, match=r"x\.bin is compressed, or does not store x\.weight row"):
        weights_in(tmp_path).mapped_table(TABLE)


@pytest.mark.parametrize("form", ["dense", "fp8", "scales"])
def test_values_that_are_not_finite_name_their_file(tmp_path, form):
    stored = {"weight": random_table()}
    if form != "dense":
        stored, _ = pack_linear("x", stored["weight"], Packing("fbgemm", 8))
    stored["weight_scale" if form == "scales" else "weight"][100, 0] = torch.nan
    save_in_shards(tmp_path, stored)
    mapped = weights_in(tmp_path).mapped_table(TABLE)
    assert mapped(torch.tensor([0, 99, 101])).isfinite().all()
    file = "weight_scale in .*part-4" if form == "scales" else "weight in .*part-2"
    with pytest.raises(InputError, match=rf"x\.{file} has .* The file is damaged"):
        mapped(torch.tensor([0, 300, 100]))


def overwrite(path):
    modified = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, ns=(0, modified + 10**9))  # The clock may not have ticked yet.


def replace_with_copy(path):
    shutil.copy2(path, path.with_suffix(".new")).replace(path)


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 200), overwrite, replace_with_copy, os.remove]
)
def test_a_file_that_changes_is_an_error(tmp_path, change):
    save_in_shards(tmp_path, {"weight": (table := random_table())})
    mapped = weights_in(tmp_path).mapped_table(TABLE)
    change(tmp_path / "part-3")
    assert mapped(torch.tensor([199])).equal(table[199:200])
    with pytest.raises(InputError, match=r"part-3 (has been truncated|cannot be read any more)"):
        mapped(torch.tensor([0, 319]))


def test_a_disk_that_fails_is_an_error(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    save_in_shards(tmp_path, {"weight": random_table()})
    mapped = weights_in(tmp_path).mapped_table(TABLE)
    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(InputError, match=r"Cannot read the weights in .*part-3: Input/output"):
        mapped(torch.tensor([319]))


def test_it_holds_no_rows_and_closes_its_files(tmp_path):
    save_in_shards(tmp_path, pack_linear("x", random_table(), Packing("fbgemm", 8))[0])
    weights = weights_in(tmp_path)

    def open_files():
        return [x for x in psutil.Process().open_files() if x.path.startswith(str(tmp_path))]

    def use():
        mapped = weights.mapped_table(TABLE)
        mapped(torch.arange(320))
        return mapped

    use()  # The codebook stays cached.
    mapped, held, _ = traced(use)
    assert (held, len(open_files())) == (0, 5)
    del mapped
    assert not open_files()


@pytest.mark.parametrize("quantize", ["none", "Q4_0"])
def test_random_weights_are_those_of_the_loaded_table(saved, monkeypatch, quantize):
    monkeypatch.setattr(loader, "_CHUNK_WEIGHTS", 2048)
    options = LoadOptions(
        model=saved[0], random_weights=True, quantize="none", hf_overrides={"ple_embed_dim": 128}
    )
    spec = Launcher(options).checkpoint.spec
    storage = Storage({}, "", "") if quantize == "none" else Storage.random(spec, quantize)
    [table] = (each for each in spec.tensors() if each.on_host and each.is_table)
    assert storage.can_map(table)
    assert bool(storage.table_format(table).encoding) == (quantize != "none")
    weights = loader.RandomWeights(spec, storage, CPU, torch.float32)
    rows = assert_gives_the_loaded_rows(weights, table)
    assert len(rows.unique(dim=0)) == 2048 // 32 < len(rows)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_random(folder, SETTINGS)


@pytest.fixture
def load_mapped(monkeypatch):
    def runner(config, device):
        return ModelRunner(replace(config, maps_tables=True), device)

    def load(folder, **options):
        model = load_in_process(folder, max_context=64, **options)
        stages = model._runtime.executor.stages
        [embedding] = (each for stage in stages for each in stage.model.ngram_embeddings())
        assert isinstance(embedding._table, MappedTable)
        return model

    monkeypatch.setattr(local, "ModelRunner", runner)
    return load


def test_it_serves_and_trains_as_transformers_does(saved, load_mapped, tmp_path):
    rows, run = reference.random_rows(4), {"steps": 2, "batch_size": 2, "lr": 3e-3}
    with load_mapped(saved[0], stages=2, step_tokens=25) as model:
        assert_matches(model, saved[1])
        model.finetune(rows, tmp_path / "start", steps=1, batch_size=1, lr=0)
        result = model.finetune(rows, tmp_path / "end", name="new", **run)
    peft = reference.with_adapter(copy.deepcopy(saved[1]), tmp_path / "start", True)
    assert result.losses == pytest.approx(reference.train(peft.eval(), rows, **run)[0], abs=1e-4)


def test_fp8_shards_with_one_scale_and_then_a_truncated_file(saved, load_mapped, tmp_path):
    oracle, tensors = copy.deepcopy(saved[1]), load_file(saved[0] / "model.safetensors")
    [(name, table)] = (x for x in oracle.named_parameters() if "ngram_embedding." in x[0])
    scale = table.abs().max()[None] / 440
    tensors |= {
        key: (x / scale).to(torch.float8_e4m3fn) for key, x in tensors.items() if ".shard_" in key
    }
    table.copy_((table / scale).to(torch.float8_e4m3fn).float() * scale)
    save_file(tensors | {f"{name}_scale": scale}, tmp_path / "model.safetensors")
    shutil.copy(saved[0] / "config.json", tmp_path)
    with load_mapped(tmp_path) as model:
        assert_matches(model, oracle)
        os.truncate(tmp_path / "model.safetensors", 100)
        with pytest.raises(StageError, match=r"model\.safetensors has been truncated"):
            model.generate(PROMPTS, greedy(2))


def test_a_gguf_file(load_mapped, tmp_path):
    def types(tensors):
        return dict.fromkeys(mixed_types(tensors), GGMLQuantizationType.Q8_0)

    dense = save_random(tmp_path / "dense", FAMILIES["qwen4_exp"])
    oracle = test_gguf_families.pack(tmp_path / "model.gguf", dense, types=types)
    with load_mapped(tmp_path / "model.gguf") as model:
        assert_matches(model, oracle)


@pytest.mark.gpu
def test_prefetching_does_not_wait_and_each_step_gets_its_own_rows():
    embedding = NgramEmbedding("x", rows=100, width=64, longest=3, heads=2, end_token=0)
    embedding._table, embedding._dtype = random_table((100, 16)), torch.float32
    embedding._multipliers, embedding._device = torch.tensor([3, 5, 7]), torch.device("cuda")
    embedding._sizes, embedding._offsets = torch.full((4,), 23), torch.arange(4) * 25
    embedding.reserve(4096)
    steps = [(torch.randint(99, (4096,)), [4096], torch.full((1, 2), -1)) for _ in range(3)]
    seen = torch.empty(3, 4096, 64, device="cuda")
    for _ in range(2):  # The first round fills the pinned allocator's cache.
        torch.cuda.synchronize()
        seen.zero_()
        torch.cuda._sleep(10**9)
        earlier_step = torch.cuda.current_stream().record_event()
        for step, own in zip(steps, seen, strict=True):
            embedding.prefetch(*step)
            own.copy_(embedding._fetched)
    assert not earlier_step.query()
    assert seen.cpu().equal(torch.stack([embedding._look_up(*step) for step in steps]))
