"""The public surface that the released README and docs show.

Additions pass. A failure here means that a program which follows those docs would break.
"""

import asyncio
import json
import re
import shlex

import pytest
import torch
import yaml

import raysharded
from raysharded import InputError, RayShardedError, Sampling, ShardedModel, StageError
from tests import support
from tests.serving import servers

ROWS = [{"prompt": f"the {letter} is", "completion": f" a {letter}"} for letter in "abcdefgh"]
JOBS = "/v1/fine_tuning/jobs"

LOADING = {
    "group_size": 32,
    "stages": 2,
    "gpu_memory": ["1GiB", "1500MiB"],
    "layers": [3, 2],
    "bandwidth": [936, 360],
    "max_context": 128,
    "kv_memory": "64MiB",
    "kv_dtype": "int8",
    "quantize": "int4",
    "dtype": "float32",
    "max_adapters": 2,
    "max_lora_rank": 8,
    "random_weights": False,
    "placement_timeout": 30,
    "transport": "object-store",
    "max_batch": 8,
    "step_tokens": 64,
    "prefix_cache": False,
    "speculate": 2,
    "kernels": "torch",
    "cuda_graphs": False,
    "step_timeout": 100,
}
SAMPLING = {
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.01,
    "seed": 1,
    "stop": "never",
    "ignore_eos": True,
    "min_tokens": 1,
}
TRAINING = {
    "steps": 2,
    "batch_size": 2,
    "micro_batch_size": 1,
    "lr": 1e-3,
    "warmup_steps": 1,
    "schedule": "cosine",
    "weight_decay": 0.01,
    "max_grad_norm": 0.5,
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_dropout": 0.1,
    "target_modules": ["q_proj", "v_proj"],
    "seed": 1,
    "val_set_size": 2,
    "save_steps": 1,
    "save_total_limit": 1,
    "eval_steps": 2,
    "logging_steps": 1,
    "resume": False,
    "overwrite": True,
    "cutoff_len": 64,
    "truncate": "left",
    "template": "llmtune",
    "train_on_prompt": True,
}
SERVING = {
    "served_name": "smol",
    "api_key": "sesame",
    "max_queue": 8,
    "replicas": 1,
    "max_replicas": 2,
    "target_requests": 8,
    "drain_timeout": 5,
}
LISTENING = {"host": "127.0.0.1", "port": 8001, "grpc_port": 9001}

TRAINED_FIELDS = "losses val_losses examples cut skipped output"
LOG_FIELDS = "step steps epoch loss lr grad_norm tokens tokens_per_second"
ADAPTER_FILES = "adapter_config.json adapter_model.safetensors raysharded.json"


def assert_has(holder, names):
    assert set(names.split()) - set(holder) == set()


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        dashed = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{dashed}" if value else f"--no-{dashed}")
        else:
            flags += [f"--{dashed}", *map(str, value if isinstance(value, list) else [value])]
    return flags


def printed_json(run, *arguments):
    code, out, err = run(*arguments, "--json")
    assert code == 0, err
    return json.loads(out)


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    """A folder with the adapter `one` and a dataset."""
    folder = tmp_path_factory.mktemp("surface")
    support.save_adapter(tiny, folder / "one")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return folder


# Python


@pytest.fixture
def model(run, tiny, root):
    files = {"weights": tiny / "model.safetensors", "tokenizer": tiny, "adapter": [root / "one"]}
    with ShardedModel.load(tiny, **LOADING, **files) as loaded:
        yield loaded


def test_python_names(tiny):
    assert_has(raysharded.__all__, "InputError RayShardedError Sampling ShardedModel StageError")
    assert issubclass(InputError, RayShardedError) and issubclass(StageError, RayShardedError)
    with pytest.raises(InputError):
        ShardedModel.load(tiny / "absent")
    with pytest.raises(InputError):
        Sampling(temperature=-1)


def test_python_generation(model, root):
    assert (model.max_context, model.adapters) == (128, ["one"])
    first, last = model.stages
    assert (first.layers[0], first.layers[1], last.layers[1]) == (0, last.layers[0], 5)
    assert first.device and first.node and first.pid

    sampling = Sampling(**SAMPLING, max_tokens=4, logprobs=2, logit_bias={5: -1.0})
    model.load_adapter(name="two", path=root / "one")
    out, _ = model.generate(prompts=["the", [1, 5]], sampling=[sampling] * 2, adapter="two")
    assert (len(out.token_ids), out.finish_reason, len(out.logprobs[0].top)) == (4, "length", 2)
    assert out.logprobs[0].logprob <= max(out.logprobs[0].top.values())
    pieces = list(model.stream(prompt="the", sampling=sampling, adapter="two"))
    assert "".join(piece.text for piece in pieces) == out.text
    logits = model.logits(prompt=[1, 15, 27], adapter="two")
    assert logits.shape == (3, len(support.VOCABULARY))
    model.unload_adapter(name="two")

    async def twins():
        await model.aload_adapter("two", root / "one")
        [again] = await model.agenerate(["the"], sampling, adapter="two")
        texts = [piece.text async for piece in model.astream("the", sampling, adapter="two")]
        assert again.text == "".join(texts) == out.text
        assert torch.equal(await model.alogits([1, 15, 27], adapter="two"), logits)
        await model.aunload_adapter("two")

    asyncio.run(twins())
    assert model.adapters == ["one"]
    model.close()


def test_python_training(model, root, tmp_path):
    entries = []
    result = model.finetune(ROWS, output=tmp_path, name="new", on_step=entries.append, **TRAINING)
    assert_has(dir(result), TRAINED_FIELDS)
    assert [entry["loss"] for entry in entries] == result.losses and "new" in model.adapters
    further = model.afinetune(root / "rows.jsonl", tmp_path / "more", adapter="new", epochs=1)
    assert asyncio.run(further).examples == len(ROWS)


def test_build_app(tiny, root):
    from raysharded.serving import build_app

    arguments = LOADING | SERVING | {"model": str(tiny), "adapter_root": str(root)}
    assert type(build_app(arguments)).__name__ == "Application"


# Commands

_EVERY_COMMAND = f"""{shlex.join(as_flags(LOADING))} --config c --weights w --tokenizer t
    --adapter a=b --lora_apply_dir a --wbits 4 --groupsize -1 --gpus 0 2 --num-gpus 2 --address a
    --random-weights --prefix-cache --cuda-graphs --transport auto --kernels auto --kv-dtype auto
    --quantize nf4 --quantize fp4 --quantize int8 --quantize none
    --dtype bfloat16 --dtype float16"""
_SIZING = """--train --cutoff-len 8 --lora-r 4 --target-modules q_proj --lora-dropout 0.1
    --batch-size 2 --micro-batch-size 1"""
FLAGS = {
    "plan": f"--json --bandwidth 900 --hop-ms 1 {_SIZING}",
    "generate": f"""{shlex.join(as_flags(SAMPLING))} --json --use-adapter a --interactive
        --instruction i --input i --do-sample --max-new-tokens 4 --logprobs 2 --logit-bias 5=1
        --min-length 1 --max_length 9 --num_beams 1 --use_cache
        --backend triton --backend cuda --backend torch""",
    "serve": f"{shlex.join(as_flags(SERVING | LISTENING))} --adapter-root a",
    "finetune": f"""{shlex.join(as_flags(TRAINING))} --json --use-adapter a --dataset d --output o
        --epochs 1 --resume --tensorboard --use-eos-token 0 --split train --server s --name n
        --api-key k --schedule linear --schedule constant --truncate right --template alpaca-lora
        --sample-by line --sample-by paragraph --sample-by document --data_type alpaca
        --data_type gpt4all --lora_out_dir o --mbatch_size 1 --resume_checkpoint
        --resume_checkpoint c --skip --gradient_checkpointing --gradient_checkpointing_ratio 1
        --checkpoint --verbose --local_rank 0 --backend torch""",
    "perplexity": "--json --use-adapter a --text t --context 8",
    "bench": f"""--json --use-adapter a --prompt-tokens 8 --new-tokens 8 --batches 1 8 --repeats 1
        --in-process --peers transformers torch-int4 llama.cpp --no-peers --serving
        --serving http prefix adapters memory load --matmul --splitting --speculation --memory
        --tokens 8 --check --text t --seed 1 {_SIZING}""",
}


@pytest.mark.parametrize("command", FLAGS)
def test_flags(run, command):
    """A flag that no command has ends the run after parsing, and must be the only complaint."""
    flags = shlex.split(f"--model m {_EVERY_COMMAND} {FLAGS[command]} --unheard-of")
    code, out, err = run(command, *flags)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert set(re.findall(r"--[\w-]+", err)) - {"--help"} == {"--unheard-of"}


def test_yaml_keys(run, tiny, root, tmp_path):
    """One file serves every command, and Python."""
    files = {"model": tiny, "weights": tiny, "tokenizer": tiny, "adapter_root": root}
    files |= {"dataset": root / "rows.jsonl", "output": tmp_path / "out"}
    settings = LOADING | TRAINING | SERVING | LISTENING | {k: str(v) for k, v in files.items()}
    settings |= {"version": 1, "adapter": {"mine": str(root / "one")}, "use_eos_token": False}
    settings |= {"split": "train", "sample_by": "line", "tensorboard": False, "data_type": "alpaca"}
    (config := tmp_path / "all.yaml").write_text(yaml.safe_dump(settings))
    assert printed_json(run, "plan", "--config", config)["max_context"] == 128
    with ShardedModel.load(config=config, max_context=96) as model:
        assert (model.max_context, model.adapters) == (96, ["mine"])

    # These need other devices or files to act, so a wrong value shows that they are read.
    for key in ("gpus", "num_gpus", "wbits", "groupsize", "address", "epochs"):
        config.write_text(yaml.safe_dump({"model": str(tiny), key: [[]]}))
        code, _, err = run("plan", "--train", "--config", config)
        assert code == 2 and key in err.replace("-", "_") and "nknown" not in err


def test_plan_json(run, tiny):
    plan = printed_json(run, "plan", "--model", tiny, "--quantize", "int4", "--gpu-memory", 2, 2)
    assert_has(plan, "max_context kv_blocks max_batch max_adapters step_tokens training_tokens")
    assert_has(plan, "quantize weights dtype")
    assert_has(plan["prediction"], "tokens_per_second hop_ms stage_ms bandwidth")
    first, last = plan["stages"]
    assert (first["layers"][0], last["layers"][1], plan["quantize"]) == (0, 5, "int4")
    assert_has(first, "peak_bytes budget_bytes weight_bytes kv_bytes adapter_bytes")
    assert_has(first, "workspace_bytes training_bytes runtime_bytes")
    training = printed_json(run, "plan", "--model", tiny, "--gpu-memory", 2, *_SIZING.split())
    assert training["prediction"] is None and training["stages"][0]["training_bytes"] > 0


@pytest.mark.parametrize("preset", ["llama-7b-4bit", "llama-65b-4bit", "falcon-40b-instruct-4bit"])
def test_presets_plan_offline(run, preset):
    assert len(printed_json(run, "plan", "--model", preset, "--gpu-memory", 24, 24)["stages"]) == 2


@pytest.mark.parametrize("mode", ["--prompt", "--chat", "--instruction"])
def test_generate_json(run, tiny, mode):
    flags = as_flags(LOADING | SAMPLING | {"max_context": 256, "max_new_tokens": 3, "logprobs": 2})
    out = printed_json(run, "generate", "--model", tiny, mode, "the", *flags)
    assert (type(out["text"]), len(out["token_ids"]), out["finish_reason"]) == (str, 3, "length")
    assert_has(out["logprobs"][0], "logprob top")


def test_finetune_json_and_output(run, tiny, root, tmp_path):
    files = ["--model", tiny, "--dataset", root / "rows.jsonl", "--output", tmp_path]
    result = printed_json(run, "finetune", *files, *as_flags(LOADING | TRAINING))
    assert_has(result, TRAINED_FIELDS)
    assert (len(result["losses"]), list(result["val_losses"])) == (2, ["2"])
    assert_has([path.name for path in tmp_path.iterdir()], ADAPTER_FILES)
    saved = [path.name for path in (tmp_path / "checkpoint-2").iterdir()]
    assert_has(saved, f"{ADAPTER_FILES} state.json")
    assert_has(saved, "first_moment.safetensors second_moment.safetensors")
    assert_has(json.loads((tmp_path / "raysharded.json").read_text()), "version template")
    first, last = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert_has(first, f"version {LOG_FIELDS}")
    assert_has(last, f"{LOG_FIELDS} val_loss")


def test_perplexity_json(run, tiny, root):
    flags = ["--model", tiny, "--text", root / "rows.jsonl", "--context", 64]
    assert printed_json(run, "perplexity", *flags)["perplexity"] > 1


# HTTP


@pytest.fixture(scope="module")
def server(tiny, root):
    with servers.in_process(tiny, adapter_root=root) as client:
        yield client


def answer(server, path, body=None):
    response = server.call(path, body)
    assert response.status == 200, response.text
    return response.json


_IGNORED = {"user": "u", "metadata": {"a": "b"}, "safety_identifier": "s", "service_tier": "auto"}
_GENERATING = SAMPLING | _IGNORED | {"model": "tiny", "n": 2, "logit_bias": {"5": -1}}


def test_completions(server):
    body = _GENERATING | {"prompt": "the", "max_tokens": 3, "logprobs": 1, "echo": True}
    whole = answer(server, "/v1/completions", body | {"best_of": 2})
    assert_has(whole, "id object created model choices usage")
    assert_has(whole["choices"][1], "index text finish_reason logprobs")
    assert_has(whole["choices"][1]["logprobs"], "tokens token_logprobs top_logprobs text_offset")
    assert_has(whole["usage"], "prompt_tokens completion_tokens total_tokens")
    assert_has(whole["usage"]["prompt_tokens_details"], "cached_tokens")
    *_, last = server.events("/v1/completions", body | {"stream_options": {"include_usage": True}})
    assert last["usage"]["completion_tokens"] == 6


def test_chat_completions(server):
    parts = [{"type": "text", "text": "the"}]
    messages = [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}]
    body = _GENERATING | {"messages": messages, "max_completion_tokens": 3}
    body |= {"logprobs": True, "top_logprobs": 1, "tool_choice": "none"}
    body |= {"add_generation_prompt": True, "chat_template_kwargs": {"enable_thinking": False}}
    body |= {"parallel_tool_calls": False, "prompt_cache_key": "k"}
    whole = answer(server, "/v1/chat/completions", body)
    assert_has(whole, "id object created model choices usage")
    assert_has(whole["choices"][1], "index message finish_reason logprobs")
    assert_has(whole["choices"][1]["message"], "role content")
    assert_has(whole["choices"][1]["logprobs"]["content"][0], "token logprob bytes top_logprobs")
    assert_has(server.events("/v1/chat/completions", body)[0]["choices"][0], "index delta")

    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    whole = answer(
        server, "/v1/chat/completions", {"messages": messages, "response_format": schema}
    )
    assert json.loads(whole["choices"][0]["message"]["content"]) == 7


def test_tokenize(server):
    body = {"prompt": "the", "add_special_tokens": False, "return_token_strs": True}
    tokenized = answer(server, "/tokenize", body)
    assert_has(tokenized, "tokens count token_strs max_model_len")
    assert answer(server, "/detokenize", {"tokens": tokenized["tokens"]})["prompt"].strip() == "the"
    assert answer(server, "/tokenize", {"messages": [{"role": "user", "content": "a"}]})["count"]


def test_models_and_adapters(server):
    load = {"lora_name": "sql", "lora_path": "one"}
    assert server.call("/v1/load_lora_adapter", load).status == 200
    assert_has([model["id"] for model in answer(server, "/v1/models")["data"]], "tiny sql")
    described = answer(server, "/v1/models/sql")
    assert (described["parent"], described["max_model_len"]) == ("tiny", 256)
    assert server.call("/v1/unload_lora_adapter", {"lora_name": "sql"}).status == 200
    assert server.call("/v1/models/sql").status == 404


def test_jobs(server):
    body = TRAINING | {"model": "tiny", "examples": ROWS, "suffix": "job", "training_file": "f"}
    route = f"{JOBS}/{answer(server, JOBS, body | {'metadata': {'a': 'b'}})['id']}"
    support.wait_until(lambda: answer(server, route)["status"] not in ("queued", "running"))
    job = answer(server, f"{route}?after=1")
    assert (job["status"], job["fine_tuned_model"], len(job["losses"])) == ("succeeded", "job", 1)
    assert_has(job, "id object model created_at finished_at error trained_tokens hyperparameters")
    assert_has(job, "organization_id result_files seed training_file validation_file metadata")
    assert_has(job, "step steps resumed_step examples cut skipped settings")
    assert_has(job["log"][0], LOG_FIELDS)
    assert job["id"] in [each["id"] for each in answer(server, JOBS)["data"]]
    for name in ADAPTER_FILES.split():
        assert server.send(f"{route}/files/{name}").getresponse().status == 200

    rates = {"n_epochs": 1000, "batch_size": 2, "learning_rate_multiplier": 2}
    long = answer(server, JOBS, {"examples": ROWS, "name": "long", "hyperparameters": rates})
    assert answer(server, f"{JOBS}/{long['id']}/cancel", {})["status"] == "cancelled"


def test_status(server):
    assert server.call("/health", authorization="").status == 200
    assert "<html" in server.call("/").text
    status = answer(server, "/status")
    assert_has(status, "model weights max_context chat adapters state trouble replica")
    assert_has(status, "running waiting kv_blocks_used kv_blocks_cached kv_blocks_total")
    assert (status["state"], status["trouble"]) == ("ready", None)
    stage = status["stages"][0]
    assert_has(stage, "layers device device_name node pid busy_share")
    assert_has(stage["memory"], "used_bytes weight_bytes kv_bytes peak_bytes budget_bytes")


def test_metrics(server):
    answer(server, "/v1/completions", {"prompt": "the", "max_tokens": 3})
    text = server.call("/metrics").text
    kinds = dict(re.findall(r"^# TYPE raysharded_(\w+) (\w+)$", text, re.MULTILINE))
    expected = {
        "gauge": """up adapters running waiting kv_blocks_used kv_blocks_cached kv_blocks_total
            stage_busy_share stage_memory_bytes""",
        "counter": """prompt_tokens_total generated_tokens_total prefix_cache_hit_tokens_total
            guessed_tokens_total guessed_tokens_accepted_total preemptions_total
            pipeline_losses_total requests_total stage_busy_seconds_total""",
        "histogram": "time_to_first_token_seconds time_per_token_seconds",
    }
    for kind, names in expected.items():
        assert_has([name for name in kinds if kinds[name] == kind], names)
    assert 'raysharded_requests_total{route="/v1/completions",status="200"}' in text
    for name in ("busy_share", "busy_seconds_total", "memory_bytes"):
        assert f'raysharded_stage_{name}{{stage="1"}}' in text


def test_errors(server):
    def refusal(path, body=None, **headers):
        response = server.call(path, body, **headers)
        assert_has(error := response.json["error"], "message type param code")
        return response.status, error["code"] or error["param"]

    route = "/v1/completions"
    assert refusal(route, {"prompt": "a", "top_p": 2}) == (400, "top_p")
    assert refusal(route, {"prompt": [5] * 300}) == (400, "context_length_exceeded")
    assert refusal(route, {"prompt": "a", "model": "x"}) == (404, "model_not_found")
    assert refusal(f"{JOBS}/absent") == (404, "job_not_found")
    assert refusal("/v1/models", authorization="Bearer wrong") == (401, "invalid_api_key")


# gRPC

RPCS = {
    "Generate": ("GenerateRequest", "GenerateResponse", False),
    "GenerateStream": ("GenerateRequest", "GenerateResponse", True),
    "Tokenize": ("TokenizeRequest", "TokenizeResponse", False),
    "ListModels": ("ListModelsRequest", "ListModelsResponse", False),
}
MESSAGES = {
    "GenerateRequest": """string model = 1; string prompt = 2; repeated uint32 prompt_token_ids = 3;
        repeated Message messages = 4; Sampling sampling = 5; string json_schema = 6""",
    "Message": "string role = 1; string content = 2",
    "Sampling": """optional uint32 max_tokens = 1; optional uint32 min_tokens = 2;
        optional double temperature = 3; optional double top_p = 4; optional int32 top_k = 5;
        optional double min_p = 6; optional int64 seed = 7; repeated string stop = 8;
        optional bool ignore_eos = 9; optional uint32 logprobs = 10;
        optional double repetition_penalty = 11; optional double presence_penalty = 12;
        optional double frequency_penalty = 13; map<uint32, double> logit_bias = 14""",
    "GenerateResponse": """string text = 1; repeated uint32 token_ids = 2;
        repeated Logprob logprobs = 3; FinishReason finish_reason = 4; Usage usage = 5""",
    "Logprob": "double logprob = 1; map<uint32, double> top = 2",
    "Usage": "uint32 prompt_tokens = 1; uint32 completion_tokens = 2; uint32 cached_tokens = 3",
    "TokenizeRequest": "string model = 1; string text = 2; bool omit_special_tokens = 3",
    "TokenizeResponse": "repeated uint32 token_ids = 1",
    "ListModelsResponse": "repeated Model models = 1",
    "Model": "string id = 1; string parent = 2; uint32 max_context = 3",
}


def declarations(descriptor):
    """A message's fields, as a .proto file spells them."""
    from google.protobuf.descriptor_pb2 import DescriptorProto

    def type_of(field):
        scalar = field.Type.Name(field.type).removeprefix("TYPE_").lower()
        return field.type_name.rpartition(".")[2] or scalar

    descriptor.CopyToProto(message := DescriptorProto())
    maps = {each.name: ", ".join(map(type_of, each.field)) for each in message.nested_type}
    for field in message.field:
        kind = type_of(field)
        if kind in maps:
            kind = f"map<{maps[kind]}>"
        elif field.label == field.LABEL_REPEATED:
            kind = f"repeated {kind}"
        elif field.proto3_optional:
            kind = f"optional {kind}"
        yield f"{kind} {field.name} = {field.number}"


def test_rpcs_and_fields():
    from raysharded.v1 import inference_pb2, inference_pb2_grpc

    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    assert service.full_name == "raysharded.v1.Inference"
    for name, expected in RPCS.items():
        rpc = service.methods_by_name[name]
        assert (rpc.input_type.name, rpc.output_type.name, rpc.server_streaming) == expected
    for name, fields in MESSAGES.items():
        declared = set(declarations(getattr(inference_pb2, name).DESCRIPTOR))
        assert {field.strip() for field in fields.split(";")} - declared == set()
    assert (inference_pb2.FINISH_REASON_STOP, inference_pb2.FINISH_REASON_LENGTH) == (1, 2)
    assert_has(dir(inference_pb2_grpc), "InferenceStub add_InferenceServicer_to_server")
