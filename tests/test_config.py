import pytest

from raysharded import InputError, Sampling
from raysharded.config import GIB, LoadOptions, ServeOptions


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (10, [10 * GIB]),
        (["10", "9.5GiB"], [10 * GIB, 9.5 * GIB]),
        ("3500MiB 2 gb", [3500 * 2**20, 2e9]),
        ("1, 1234567B", [GIB, 1234567]),
    ],
)
def test_sizes(written, expected):
    options = LoadOptions(model="m", gpu_memory=written)
    assert [round(size * GIB) for size in options.gpu_memory] == expected
    assert LoadOptions(**options.model_dump()) == options


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu_memory": ["lots"]}, "'lots' is not a size"),
        ({"gpu_memory": [0]}, "gpu_memory: .*greater than 0"),
        ({"gpu_memory": [1, 2], "stages": 3}, "got 2 for 3 stages"),
        ({"layers": [1, 2], "stages": 3}, "one count per stage: got 2 for 3"),
        ({"layers": "1 2 3", "gpu_memory": [8, 8]}, "one count per stage: got 3 for 2"),
        ({"layers": [1, 2], "gpus": [0, 1, 2]}, "3 GPUs for only 2"),
        ({"layers": [4, 0]}, "layers: .*greater than or equal to 1"),
        ({"bandwidth": [900, 0]}, "bandwidth: .*greater than"),
        ({"gpus": [0, 0]}, "twice"),
        ({"gpus": [0, 1], "stages": 1}, "2 GPUs for only 1"),
        ({"gpus": [0], "num_gpus": 1}, "exclude each other"),
        ({"num_gpus": 3, "stages": 2}, "3 GPUs for only 2"),
        ({"placement_timeout": -1}, "placement_timeout"),
        ({"quantize": "q4"}, "quantize: 'q4' is not one of .*nf4.*Q4_K_M"),
        ({"quantize": "q4_k_m"}, "--quantize Q4_K_M needs --random-weights"),
        ({"quantize_rest": "int4"}, "quantize_rest: .*'int8'"),
        ({"stagez": 2}, "'stagez' is not a known setting"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        LoadOptions(model="m", **settings)


def test_replicas_divide_the_gpus():
    assert ServeOptions(model="m", replicas=2).stage_count(8) == 4
    assert ServeOptions(model="m", max_replicas=4, gpus=[0, 1, 2, 3]).stage_count(8) == 1
    assert ServeOptions(model="m", replicas=2, num_gpus=3).stage_count(8) == 3
    with pytest.raises(InputError, match="--max-replicas 1 is below"):
        ServeOptions(model="m", replicas=2, max_replicas=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"stop": ""},
        {"max_tokens": 0},
    ],
)
def test_bad_sampling(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling(**settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "模型").mkdir()
    text = "version: 1\r\nmodel: 模型\r\nmax-context: 99\r\nstages: 3\r\nport: 81\r\ndtype:\r\n"
    (path := tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    options = LoadOptions.resolve(path, stages=2, max_context=None)
    assert options == LoadOptions(model=tmp_path / "模型", max_context=99, stages=2)
    assert ServeOptions.resolve(path).port == 81


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2", "version 2"),
        ("model: 2024-13-45", "not valid YAML"),
        ("model: m\nstages: yes", "stages: takes a value"),
        ("model: ''", "model: string should have at least 1"),
        ("- a", "settings by name"),
        ("a: [", "not valid YAML"),
        ("", "model is required"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        LoadOptions.resolve(path)


def test_adapters_by_folder_or_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3").mkdir()
    options = LoadOptions(model="m", adapter=["runs/first/", "b=x=y", "lr=3", "runs/lr=4"])
    assert options.adapter == {
        "first": "runs/first/",
        "b": "x=y",
        "lr=3": "lr=3",
        "lr=4": "runs/lr=4",
    }
    assert LoadOptions(**options.model_dump()) == options
    with pytest.raises(InputError, match="two adapters are called 'a'"):
        LoadOptions(model="m", adapter=["one/a", "two/a"])


@pytest.mark.parametrize("written", ["mine", "[mine=mine]", "{mine: mine}"])
def test_a_file_s_paths_are_beside_it_and_weights_replace_random_ones(tmp_path, written):
    (tmp_path / "mine").mkdir()
    (path := tmp_path / "a.yaml").write_text(f"model: m\nrandom_weights: true\nadapter: {written}")
    options = LoadOptions.resolve(path, weights="real.pt")
    assert (options.adapter, options.random_weights) == ({"mine": str(tmp_path / "mine")}, False)


@pytest.mark.parametrize("size", ["10GiB;20GiB", "10GiB+6GiB", "8-12GiB", "GiB", "3 bits or so"])
def test_nothing_may_follow_a_size(size):
    with pytest.raises(InputError, match="is not a size"):
        LoadOptions(model="a", kv_memory=size)
