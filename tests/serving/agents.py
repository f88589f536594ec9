"""Real coding agents, each told by a scripted model to write a file. pytest does not run this.

Install the agents from npm and put them on the PATH. Then, in a network namespace that has only
loopback, so that no agent can reach its maker:

    python -m tests.serving.agents [--chat-template FILE] [AGENT ...]

It fails unless the file is written and each request finds most of the previous prompt cached.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from string import Template

import pytest
from transformers import AutoTokenizer

from raysharded.chat.messages import ChatRequest, Message, ToolCall
from raysharded.chat.rendering import render
from raysharded.serving.request_context import RequestContext
from tests import scripted, support
from tests.models.conformance import save_random
from tests.models.test_qwen3_5 import TEXT
from tests.serving import servers

CONTEXT = 65536
LEAST_CACHED = 0.9
FILE, CONTENT = "greeting.txt", "Hello from the model."
TASK = f"Put a greeting in {FILE}."
END_OF_TURN = "<|im_end|>"


@dataclass
class Agent:
    """All texts may hold $url, $key, $model, $context, $task, $file, $path and $content."""

    command: list[str]
    calls: list[tuple[str, dict]]
    """The tool and the arguments of each turn. After the last one, the model only answers."""
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """By their paths in the agent's home."""


CODEX_SETTINGS = """
model = "$model"
model_provider = "raysharded"
model_context_window = $context
features.view_image = false

[model_providers.raysharded]
name = "raysharded"
base_url = "$url/v1"
env_key = "RAYSHARDED_API_KEY"
"""
CODEX = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "$task"]
# Codex offers apply_patch and tool_search as tools only to a model that is in its catalog.
CODEX_CATALOG = """{"models": [{
  "slug": "$model", "display_name": "$model", "base_instructions": "You are a coding agent.",
  "apply_patch_tool_type": "freeform", "supports_search_tool": true, "shell_type": "unified_exec",
  "supported_reasoning_levels": [], "support_verbosity": false, "experimental_supported_tools": [],
  "truncation_policy": {"mode": "tokens", "limit": 10000},
  "visibility": "list", "supported_in_api": true, "priority": 0
}]}"""
PATCH = "*** Begin Patch\n*** Add File: $file\n+$content\n*** End Patch"
CLAUDE_CODE_SETTINGS = {
    "ANTHROPIC_BASE_URL": "$url",
    "ANTHROPIC_AUTH_TOKEN": "$key",
    "ANTHROPIC_MODEL": "$model",
    **{f"ANTHROPIC_DEFAULT_{size}_MODEL": "$model" for size in ("HAIKU", "SONNET", "OPUS")},
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "$context",
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
OPENCODE_SETTINGS = """{
  "model": "raysharded/$model",
  "provider": {"raysharded": {
    "npm": "@ai-sdk/openai-compatible",
    "options": {"baseURL": "$url/v1", "apiKey": "{env:RAYSHARDED_API_KEY}"},
    "models": {"$model": {"limit": {"context": $context, "output": 8192}}}
  }}
}"""

AGENTS = {
    "claude-code": Agent(
        ["claude", "--permission-mode", "acceptEdits", "--print", "$task"],
        [
            ("Write", {"file_path": "$path", "content": "$content\n"}),
            ("ToolSearch", {"query": "select:CronList"}),  # Loads a deferred tool.
            ("CronList", {}),
            ("Read", {"file_path": "$path"}),
        ],
        CLAUDE_CODE_SETTINGS,
    ),
    "opencode": Agent(
        ["opencode", "run", "$task"],
        [
            ("write", {"filePath": "$path", "content": "$content\n"}),
            ("read", {"filePath": "$path"}),
        ],
        {"RAYSHARDED_API_KEY": "$key"},
        {".config/opencode/opencode.json": OPENCODE_SETTINGS},
    ),
    "codex": Agent(
        CODEX,
        [
            ("exec_command", {"cmd": "echo '$content' > $file"}),
            ("exec_command", {"cmd": "cat $file"}),
        ],
        {"RAYSHARDED_API_KEY": "$key"},
        {".codex/config.toml": CODEX_SETTINGS},
    ),
    "codex-patch": Agent(
        CODEX,
        [("apply_patch", {"input": PATCH}), ("exec_command", {"cmd": "cat $file"})],
        {"RAYSHARDED_API_KEY": "$key"},
        {
            ".codex/config.toml": f'model_catalog_json = "catalog.json"{CODEX_SETTINGS}',
            ".codex/catalog.json": CODEX_CATALOG,
        },
    ),
    "qwen-code": Agent(
        ["qwen", "--auth-type", "openai", "--approval-mode", "auto-edit", "$task"],
        [
            ("write_file", {"file_path": "$path", "content": "$content\n"}),
            ("read_file", {"file_path": "$path"}),
        ],
        {"OPENAI_BASE_URL": "$url/v1", "OPENAI_API_KEY": "$key", "OPENAI_MODEL": "$model"},
        {".qwen/settings.json": '{"model": {"generationConfig": {"contextWindowSize": $context}}}'},
    ),
}


def save_model(folder, template):
    """With a real vocabulary, since an agent's prompt has too many bytes to be read one by one."""
    tokenizer = AutoTokenizer.from_pretrained(support.SMOLLM)
    tokenizer.add_tokens(scripted.MARKERS)
    tokenizer.chat_template = template
    # Recurrent state is the harder case for the prefix cache, since it resumes only at snapshots.
    layers = {
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    }
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    save_random(folder, TEXT | {"model_type": "qwen3_5_text"} | layers | sizes | heads)
    tokenizer.save_pretrained(folder)
    return folder


class AgentScript(scripted.Script):
    """Agents also ask for titles and summaries, so a reply depends on its prompt alone."""

    def __init__(self, monkeypatch, reader, calls):
        super().__init__(monkeypatch, reader.tokenizer)
        self.reader, self.calls, self.requests = reader, calls, []
        own = RequestContext.generate

        async def generate(context, parsed):
            self.say(self._reply)
            requests = await own(context, parsed)
            prompt = self.tokenizer.decode(list(parsed.prompts[0]), self.tokenizer.special_tokens)
            if self._is_main(prompt):
                self.requests += requests
            return requests

        monkeypatch.setattr(RequestContext, "generate", generate)

    def tokens(self, text):
        return self.tokenizer.encode(text, False)

    def _is_main(self, prompt):
        return TASK in prompt and re.search(f'(": "|<name>){self.calls[0][0]}["<]', prompt)

    def _reply(self, prompt):
        step = len(set(re.findall(r"This is step \d+\.", prompt)))
        calls = [ToolCall("", name, json.dumps(given)) for name, given in self.calls[step:][:1]]
        text = f"This is step {step}." if calls else "The file is written."
        turn = Message("assistant", [text], f"I think about step {step}.", calls)
        written = self._as_written(turn if self._is_main(prompt) else Message("assistant", ["Hi"]))
        # The prompt may have opened the reasoning, or closed it too.
        if prompt.rstrip().endswith("</think>"):
            return written.rpartition("</think>")[2].lstrip()
        return written.removeprefix("<think>\n") if prompt.endswith("<think>\n") else written

    def _as_written(self, turn):
        """By the template itself, which puts a call in its own convention."""
        chat = ChatRequest([Message("user", ["Go."]), turn], add_generation_prompt=False)
        text = self.tokenizer.unescape(render(self.reader, chat)[0].text)
        return text.rpartition("<|im_start|>assistant\n")[2].partition(END_OF_TURN)[0]


def filled(value, names):
    if isinstance(value, dict):
        return {key: filled(each, names) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [filled(each, names) for each in value]
    return Template(value).safe_substitute(names) if isinstance(value, str) else value


def keep_bodies(monkeypatch, service, folder):
    own = service.parse

    def parse(parser, body, *rest):
        (folder / f"body-{len(list(folder.glob('body-*')))}.json").write_bytes(body)
        return own(parser, body, *rest)

    monkeypatch.setattr(service, "parse", parse)


def run(agent, server, folder):
    """What went wrong, if anything. `folder` gets the agent's output, requests and prompts."""
    home, work = folder / "home", folder / "work"
    names = {"url": server.url, "key": server.key, "model": "tiny", "context": CONTEXT}
    names |= {"task": TASK, "file": FILE, "path": work / FILE, "content": CONTENT}
    agent = Agent(**filled(vars(agent), names))
    home.mkdir(parents=True)
    work.mkdir()
    for name, text in agent.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)

    with pytest.MonkeyPatch.context() as monkeypatch, (folder / "log").open("w") as log:
        script = AgentScript(monkeypatch, server.runtime.prompts, agent.calls)
        keep_bodies(monkeypatch, server.service, folder)
        status = subprocess.call(
            agent.command,
            cwd=work,
            env={"PATH": os.environ["PATH"], "HOME": str(home)} | agent.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            timeout=600,
        )
    for number, prompt in enumerate(script.prompts):
        (folder / f"prompt-{number}.txt").write_text(prompt)

    shares = []
    for number, (previous, request) in enumerate(pairwise(script.requests), 2):
        cached = min(request.cached_tokens, previous.prompt_tokens)
        shares.append(cached / previous.prompt_tokens)
        print(f"  request {number}: {cached} of {previous.prompt_tokens} tokens, {shares[-1]:.1%}")
    if status:
        return f"it ended with status {status}"
    if not (work / FILE).exists() or (work / FILE).read_text().strip() != CONTENT:
        return "the file was not written"
    if len(shares) < len(agent.calls):
        return f"it made only {len(script.requests)} requests"
    return "too little came from the cache" if min(shares) < LEAST_CACHED else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agents", nargs="*", help=f"of {', '.join(AGENTS)}; by default all")
    parser.add_argument("--chat-template", type=Path, help="one with ChatML's turns, as Qwen's")
    arguments = parser.parse_args()
    agents = {name: AGENTS[name] for name in arguments.agents or AGENTS}
    template = arguments.chat_template.read_text() if arguments.chat_template else scripted.TEMPLATE
    root, failed = Path(tempfile.mkdtemp(prefix="agents-")), False
    print(f"Logs, requests and prompts are in {root}.")
    model = save_model(root / "model", template)
    with servers.in_process(model, stages=1, max_context=CONTEXT) as server:
        for name, agent in agents.items():
            print(f"{name}, and how much of each previous prompt was cached:", flush=True)
            problem = run(agent, server, root / name)
            print(f"  FAILED: {problem}" if problem else "  passed", flush=True)
            failed |= bool(problem)
    return failed


if __name__ == "__main__":
    sys.exit(main())
