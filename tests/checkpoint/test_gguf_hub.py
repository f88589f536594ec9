"""`owner/repo:Q4_K_M`, on a mock of the hub."""

import pickle
import shutil

import pytest

from raysharded.checkpoint.checkpoint import Checkpoint
from raysharded.checkpoint.gguf import header
from raysharded.checkpoint.gguf.choices import find_gguf
from raysharded.checkpoint.locate import Locator
from raysharded.config import LoadOptions
from raysharded.errors import InputError
from raysharded.launch import Launcher
from tests import support
from tests.checkpoint.mock_hub import MockHub, cached_weights
from tests.checkpoint.tiny_gguf import write_llama

NAME = "them/tiny-GGUF"
PROMPT = support.random_prompt(12)
PUBLISHED = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m_q4_0.gguf", "m.i1-IQ3_S.gguf"),
    *("m-BF16.gguf", "m-F16.gguf", "m-Q5_K_M.gguf", "m-uncut-Q5_K_M.gguf", "m-MXFP4_MOE.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "imatrix_m.gguf", "mtp-m-Q4_K_M.gguf"),
    *("MTP/m-Q8_0-MTP.gguf", "MTP/m-MTP-BF16.gguf"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ", 1024)  # These files are small too.
    with MockHub(tmp_path / "hub") as hub, hub.client(tmp_path / "cache"):
        yield hub


@pytest.fixture
def parts(hub):
    """Of Q8_0, which lie beside two single files."""
    for kind in ("Q4_0", "F16"):
        write_llama(hub.root / NAME / f"tiny-{kind}.gguf", kind=kind)
    return write_llama(hub.root / NAME / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=19)


def logits(model, **options):
    with support.load_in_process(model, **options) as loaded:
        return loaded.logits(PROMPT)


def test_what_a_tag_names(hub):
    for file in PUBLISHED:
        (hub.root / NAME / file).parent.mkdir(parents=True, exist_ok=True)
        (hub.root / NAME / file).touch()
    locate = Locator()

    def files(tag):
        return find_gguf(locate(f"{NAME}:{tag}"))

    for tag, file in {
        **{"Q4_K": "m-Q4_K", "q4_k_m": "m-Q4_K_M", "Q4_0": "m_q4_0", "F16": "m-F16"},
        **{"UD-Q4_K_XL": "m-UD-Q4_K_XL", "Q4_K_XL": "m-UD-Q4_K_XL", "IQ3_S": "m.i1-IQ3_S"},
        **{"m-Q5_K_M.gguf": "m-Q5_K_M", "uncut": "m-uncut-Q5_K_M", "MXFP4_MOE": "m-MXFP4_MOE"},
    }.items():
        assert files(tag) == [f"{file}.gguf"]
    assert files("Q8_0") == files("m-Q8_0-00002-of-00002.gguf") == PUBLISHED[10:12]
    assert find_gguf(locate(f"hf.co/{NAME}:Q4_K")) == ["m-Q4_K.gguf"]
    with pytest.raises(InputError, match="several models in Q5_K_M") as caught:
        files("Q5_K_M")
    assert len(pickle.loads(pickle.dumps(caught.value)).choices) == 2
    for tag, problem in (("Q4", "has no Q4"), ("latest", "has several GGUF models")):
        with pytest.raises(InputError, match=problem) as caught:
            files(tag)
        # Each name in the list is one that works.
        names = [line.split()[0] for line in str(caught.value).splitlines()[1:]]
        assert sorted(f for name in names for f in find_gguf(locate(name))) == sorted(
            PUBLISHED[:12]
        )


def test_a_repository_that_is_named_like_a_file(hub):
    write_llama(hub.root / "them/tiny.gguf/tiny-Q8_0.gguf")
    assert find_gguf(Locator()("them/tiny.gguf:Q8_0")) == ["tiny-Q8_0.gguf"]


def test_only_that_quantization_is_fetched_and_then_works_offline(hub, parts, tmp_path):
    expected = logits(parts[0])
    assert logits(f"{NAME}:q8_0").equal(expected)
    assert hub.downloads() == [f"Q8_0/{part.name}" for part in parts]
    hub.requests.clear()
    with hub.client(tmp_path / "cache", offline=True):
        assert logits(f"{NAME}:Q8_0").equal(expected)
        assert "tiny-Q4_0.gguf" in support.refusal(f"{NAME}:Q4_0")
        shutil.rmtree(next((tmp_path / "cache").glob("*/trees")))  # As llama.cpp leaves it.
        assert logits(f"{NAME}:Q8_0").equal(expected)
    assert not hub.requests


def test_planning_and_listing_read_only_headers(hub, parts):
    plan, local = (
        Launcher(LoadOptions(model=model, gpu_memory=[2])).plan()
        for model in (f"{NAME}:Q8_0", parts[0])
    )
    assert plan.stages[0].weight_bytes == local.stages[0].weight_bytes
    assert plan.storage.label == local.storage.label
    sent = sum(request.sent for request in hub.weight_requests())
    assert 0 < sent < sum(part.stat().st_size for part in parts) / 4
    with pytest.raises(InputError) as caught:
        Launcher(LoadOptions(model=NAME, gpu_memory=[2]))
    rows = [line.split() for line in str(caught.value).splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [
        (f"{NAME}:{tag}", "fits") for tag in ("Q4_0", "Q8_0", "F16")
    ]
    assert not hub.downloads()


def test_each_node_fetches_its_own_parts(hub, parts, tmp_path):
    checkpoint = Checkpoint(LoadOptions(model=f"{NAME}:Q8_0"))
    checkpoint.open_weights(download=False)
    assert not hub.downloads()
    sent = pickle.dumps(checkpoint.files)
    for node, layers, own in (("a", range(2), parts[:1]), ("b", range(2, 4), parts[1:])):
        with hub.client(tmp_path / node):
            files = pickle.loads(sent).fetch_for(checkpoint.spec, layers)
            norm = f"model.layers.{layers[0]}.input_layernorm.weight"
            assert files.path(norm).is_relative_to(tmp_path / node)
            assert files.read(norm).min() >= 1
        assert cached_weights(tmp_path / node) == {part.name for part in own}


def test_replicas_agree_on_the_commit(hub, parts):
    notes = {}
    first = Checkpoint(LoadOptions(model=f"{NAME}:Q4_0"), locate=Locator(notes.setdefault))
    hub.commit = "b" * 40
    second = Checkpoint(LoadOptions(model=f"{NAME}:Q4_0"), locate=Locator(notes.setdefault))
    assert first.source == second.source
    named = Checkpoint(LoadOptions(model=f"{NAME}:Q4_0", revision="c" * 40))
    assert named.source.revision == "c" * 40


def test_a_repository_with_a_config_too(hub, tiny):
    folder = shutil.copytree(tiny, hub.root / NAME)
    write_llama(folder / "tiny-Q8_0.gguf")
    layers = [Checkpoint(LoadOptions(model=m)).spec.num_layers for m in (NAME, f"{NAME}:Q8_0")]
    assert layers == [5, 4]
    (folder / "model.safetensors").unlink()
    hub.commit = "b" * 40
    assert Checkpoint(LoadOptions(model=NAME)).spec.num_layers == 4
    shutil.copytree(tiny, hub.root / "them/dense")
    assert "has no GGUF model" in support.refusal("them/dense:Q8_0")


def test_faults_are_found_before_the_download(hub, parts):
    (cut := hub.root / NAME / "tiny-F16.gguf").write_bytes(cut.read_bytes()[:-99])
    assert "tiny-F16.gguf is truncated" in support.refusal(f"{NAME}:F16")
    parts[1].unlink()
    assert f"{parts[1].name} of {NAME}: there is no such" in support.refusal(f"{NAME}:Q8_0")
    assert not hub.downloads()


def test_a_server_without_ranges(hub, parts):
    hub.honours_ranges = False
    assert logits(f"{NAME}:Q4_0").equal(logits(hub.root / NAME / "tiny-Q4_0.gguf"))
