"""The coordinator reads a hub model in parts, and each node fetches its own stages' files."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from raysharded.checkpoint import ranges, tensors
from raysharded.checkpoint.adapter import Adapter
from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.loader import FileWeights
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from tests import support
from tests.checkpoint.mock_hub import TOKEN, MockHub, cached_weights
from tests.checkpoint.packers import Packing, pack_folder

NAME = "them/model"
CPU = torch.device("cpu")
STAGES = [range(1), range(1, 3), range(3, 5)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With this process as the coordinator."""
    monkeypatch.setattr(tensors, "_USUAL_HEADER_BYTES", 1024)  # These files are small too.
    with MockHub(tmp_path / "hub") as hub, hub.client(tmp_path / "coordinator"):
        yield hub


@pytest.fixture
def folder(tiny, hub):
    return shutil.copytree(tiny, hub.root / NAME)


def shard(folder, count=5, save=save_file, pattern="model{}.safetensors"):
    """In the order of their names, but with the head last, so that layers straddle files."""
    stored = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    names = sorted(stored, key=lambda name: ("lm_head" in name, name))
    files = [pattern.format(f"-{n + 1:05}-of-{count:05}") for n in range(count)]
    places = {name: files[index * count // len(names)] for index, name in enumerate(names)}
    for file in files:
        save({name: stored[name] for name in names if places[name] == file}, folder / file)
    (folder / f"{pattern.format('')}.index.json").write_text(json.dumps({"weight_map": places}))
    return files


def opened(model=NAME, download=False):
    checkpoint = Checkpoint(LoadOptions(model=model), "none")
    checkpoint.open_weights(download=download)
    return checkpoint


def reads_of_loading(checkpoint, files, layers):
    """Everything that a stage's loader reads, by name."""
    reads = {}

    class Recorded(tensors.TensorFiles):
        def read(self, name, rows=None):
            reads[name] = super().read(name, rows)
            return reads[name]

    held = (checkpoint.spec, checkpoint.storage, CPU, torch.float32)
    loader = FileWeights(Recorded(**vars(files)), *held)
    list(deepcopy(checkpoint.spec.model).load(layers, loader))
    return reads


def assert_same_model(checkpoint, local):
    assert (checkpoint.spec, checkpoint.storage) == (local.spec, local.storage)
    assert checkpoint.files.entries == local.files.entries
    assert checkpoint.files.sizes == local.files.sizes


def tie(folder, stored):
    """`stored` makes the head's tensor from the embedding, if there is to be one."""
    support.edit_json(folder / "config.json", tie_word_embeddings=True)
    content = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    del content["lm_head.weight"]
    if stored:
        content["lm_head.weight"] = stored(content["model.embed_tokens.weight"])
    save_file(content, folder / "model.safetensors")


def mixture(folder):
    support.save_llama(folder, model_type="mixtral", num_local_experts=2)
    pack_folder(folder, Packing("awq", group=32))


def bitsandbytes(folder):
    functional = pytest.importorskip("bitsandbytes.functional")
    content = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in content if name.endswith("proj.weight")]:
        packed, state = functional.quantize_4bit(content[name].to(support.DEVICE))
        tables = {f"{name}.{key}": t.cpu().clone() for key, t in state.as_dict(packed=True).items()}
        content |= tables | {name: packed.cpu()}
    save_file(content, folder / "model.safetensors")


MODELS = {
    "dense": lambda folder: None,
    "tied": lambda folder: tie(folder, None),
    "tied and stored twice": lambda folder: tie(folder, torch.clone),
    "tied in name only": lambda folder: tie(folder, torch.neg),
    "act-order": lambda folder: pack_folder(folder, Packing("gptq", group=32, order="own")),
    "zero biases": lambda folder: pack_folder(folder, Packing("grouped", group=32)),
    "compressed-tensors": lambda folder: pack_folder(folder, Packing("ct", group=32, order="own")),
    "bitsandbytes": bitsandbytes,
    "mixture": mixture,
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_node_holds_only_what_its_stage_reads(hub, folder, tmp_path, kind):
    MODELS[kind](folder)
    shards = shard(folder)
    checkpoint, local = opened(), opened(folder)
    assert_same_model(checkpoint, local)
    assert not hub.downloads() and not cached_weights(tmp_path / "coordinator")
    for file in shards:
        sent = sum(request.sent for request in hub.requests if request.file == file)
        assert 0 < sent < (folder / file).stat().st_size / 2
    pickled = pickle.dumps(checkpoint.files)
    assert len(pickled) < len(pickle.dumps(local.files)) + 500

    for index, layers in enumerate(STAGES):
        with hub.client(cache := tmp_path / f"node{index}"):
            files = pickle.loads(pickled).fetch_for(checkpoint.spec, layers)
        with hub.client(cache, offline=True):
            reads = reads_of_loading(checkpoint, files, layers)
        expected = reads_of_loading(local, local.files, layers)
        torch.testing.assert_close(reads, expected, rtol=0, atol=0)
        assert cached_weights(cache) == {files.entries[name].file for name in reads} < set(shards)


def test_a_lone_stage_does_not_fetch_a_copy_of_its_embedding(hub, folder):
    tie(folder, torch.clone)
    shards = shard(folder, count=48)
    checkpoint = opened()
    assert checkpoint.files.entries["lm_head.weight"].file == shards[-1]
    checkpoint.files.fetch_for(checkpoint.spec, range(5))
    assert hub.downloads() == shards[:-1]


def test_few_requests_are_made_and_the_hub_keeps_the_token(hub, folder):
    pack_folder(folder, Packing("ct", group=32))
    shards = shard(folder)
    opened()
    asked = {"hub": [], "storage": []}
    for request in hub.weight_requests():
        asked[request.host].append(request.token)
    # Two for a long header, one for all of a file's `weight_shape`, and one to try a range.
    count = 3 * len(shards) + 1
    assert asked == {"hub": [f"Bearer {TOKEN}"] * count, "storage": [None] * count}


def test_very_many_small_tensors_share_requests(hub, folder, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_REQUESTS", 8)
    pack_folder(folder, Packing("gptq", group=32, order="own"))
    assert_same_model(opened(), opened(folder))
    # Beside those for the header, the range that is tried and a look at one linear's zero points.
    assert sum(request.host == "hub" for request in hub.weight_requests()) <= 8 + 4


def test_nodes_keep_to_the_coordinator_s_revision(hub, folder, tmp_path):
    shard(folder)
    checkpoint, first = opened(), hub.commit
    hub.commit = "b" * 40
    with hub.client(tmp_path / "node"):
        checkpoint.files.fetch_for(checkpoint.spec, STAGES[1])
    assert hub.downloads()
    assert {request.revision for request in hub.weight_requests()} == {first}


def test_stages_share_a_cache_that_then_serves_offline(hub, folder, tmp_path):
    shards = shard(folder)
    checkpoint = opened()

    def fetch(layers):
        return checkpoint.files.fetch_for(checkpoint.spec, layers)

    with hub.client(tmp_path / "coordinator", offline=True), pytest.raises(InputError) as caught:
        fetch(STAGES[0])
    assert f"Cannot download {shards[0]} of {NAME}" in str(caught.value)
    fetch(STAGES[0])
    assert_same_model(opened(), checkpoint)  # From a cache that has some of the files.
    with ThreadPoolExecutor() as pool:
        list(pool.map(fetch, STAGES * 2))
    assert hub.downloads() == shards
    with hub.client(tmp_path / "coordinator", offline=True):
        assert_same_model(opened(), checkpoint)
        path = fetch(STAGES[2]).path("lm_head.weight")
        path.write_bytes(b"short")
        with pytest.raises(InputError, match=r"has 5 bytes.*Delete it"):
            fetch(STAGES[2])


def test_opening_again_to_download(hub, folder):
    shards = shard(folder)
    opened().open_weights()
    assert hub.downloads() == shards


def test_an_adapter_is_compared_with_a_head_on_the_hub(hub, folder, tmp_path):
    support.save_adapter(folder, lora := tmp_path / "lora", target_modules=["lm_head"])
    checkpoint = opened()
    assert Adapter.open(str(lora), checkpoint.spec, checkpoint.files).ranks == {"lm_head": 4}
    saved = load_file(lora / "adapter_model.safetensors")
    changed = {name: tensor + 1 for name, tensor in saved.items()}
    save_file(changed, lora / "adapter_model.safetensors")
    with pytest.raises(InputError, match="only LoRA matrices"):
        Adapter.open(str(lora), checkpoint.spec, checkpoint.files)
    assert not hub.downloads()


@pytest.mark.parametrize("obstacle", ["pickles", "no ranges"])
def test_what_cannot_be_read_in_parts_is_downloaded(hub, folder, obstacle):
    pack_folder(folder, Packing("gptq", group=32))
    hub.honours_ranges = obstacle != "no ranges"
    shards = shard(folder, 2, *((torch.save, "pytorch_model{}.bin") if hub.honours_ranges else ()))
    assert_same_model(opened(), opened(folder))
    assert hub.downloads() == shards
    if not hub.honours_ranges:  # The client hangs up on this one, rather than hold a file.
        assert sum(r.ranged and r.host == "storage" for r in hub.requests) == 1


def test_a_range_that_is_ignored_later_is_not_misread(hub, folder):
    checkpoint, name = opened(), "model.norm.weight"
    hub.honours_ranges = False
    assert checkpoint.files.read(name).equal(opened(folder).files.read(name))


def test_answers_that_break_off(hub, folder, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The hub client's pauses between tries.
    hub.answers_to_cut = 2
    assert_same_model(opened(), opened(folder))
    hub.answers_to_cut = 100
    with pytest.raises(InputError, match=f"Cannot download model.safetensors of {NAME}"):
        opened()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "is truncated"),
        (lambda content: content[:100], "is truncated"),
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content.replace(b"[64]", b"[65]", 1), "is truncated"),
        (lambda content: content.replace(b"layers.4", b"layers.9"), "lack model.layers.4"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_refused_as_if_downloaded(folder, damage, cause):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    messages = set()
    for download in (False, True):
        with pytest.raises(InputError, match=cause) as caught:
            opened(download=download)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_shard_that_the_hub_lacks(folder):
    (folder / (missing := shard(folder)[2])).unlink()
    with pytest.raises(InputError, match=f"Cannot download {missing} of {NAME}: there is no such"):
        opened()


def test_a_node_needs_only_its_own_shards_of_a_local_model(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    shards, checkpoint, layers = shard(folder), opened(folder), STAGES[0]
    expected = reads_of_loading(checkpoint, checkpoint.files, layers)
    own = {checkpoint.files.entries[name].file for name in expected}
    for path in folder.iterdir():
        if path.name not in own:
            path.unlink()
    files = checkpoint.files.fetch_for(checkpoint.spec, layers)
    torch.testing.assert_close(reads_of_loading(checkpoint, files, layers), expected)

    def refusal():
        with pytest.raises(InputError) as caught:
            checkpoint.files.fetch_for(checkpoint.spec, layers)
        return str(caught.value)

    size = (path := folder / shards[0]).stat().st_size
    path.write_bytes(b"short")
    assert f"{path} has 5 bytes, but had {size:,}" in refusal()
    path.unlink()
    assert f"{path} is missing" in refusal()
    path.mkdir()
    assert f"Cannot read {path}" in refusal()
    shutil.rmtree(folder)
    assert f"no folder {folder}. A local model must be at the same path on every node" in refusal()
