import asyncio
import json
import pickle
import random
from functools import cache
from itertools import compress

import pytest

from raysharded.chat.messages import Tool
from raysharded.chat.parsers import AnswerRules
from raysharded.engine.grammar import Grammars, grammar_of, json_rule
from raysharded.engine.matchers import Matchers
from raysharded.errors import InputError
from tests.chat.dialects import byte_tokenizer, public_cases
from tests.chat.parsing import (
    DIALECTS,
    PUBLIC_FAMILIES,
    Model,
    every_model,
    model_of,
    public_model,
    public_tools,
)

jsonschema = pytest.importorskip("jsonschema")


class InProcessCompiler:
    def __init__(self, tokenizer):
        self.matchers = Matchers(tokenizer.as_json(), tokenizer.size, [tokenizer.end_token])
        self.end_tokens = frozenset([tokenizer.end_token])

    def compiles(self, lark):
        return not isinstance(self.matchers.compile(lark), Exception)

    def choose(self, alternatives):
        def compiles(rule):
            return self.compiles(grammar_of(rule))

        return [next(filter(compiles, rules[:-1]), rules[-1]) for rules in alternatives]


compiler_of = cache(InProcessCompiler)


class Grammar:
    def __init__(self, model, *tools, prompt=":", continues=False, **rules):
        self.model, compiler = model, compiler_of(model.tokenizer)
        constraint = model.convention.constraint(
            model.tokenizer, model.encode(prompt), AnswerRules(tools, **rules), continues
        )
        lark = pickle.loads(pickle.dumps(constraint)).grammar(compiler)
        if isinstance(error := compiler.matchers.compile(lark), Exception):
            raise error
        self._start = compiler.matchers._matcher(lark)

    def admits(self, output):
        """As a whole answer, through the masks that the engine would use."""
        matcher = self._start.deep_copy()
        for token in [*self.model.encode(output), self.model.tokenizer.end_token]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return True

    def walk(self, rng, start=""):
        """Random tokens, with a liking for those of markup. None if it does not end."""
        matcher, tokens = self._start.deep_copy(), self.model.encode(start)
        assert matcher.consume_tokens(tokens)
        size, end = self.model.tokenizer.size, self.model.tokenizer.end_token
        sample = self.model.calls(("walk", {"city": "a", "days": 1})) + self.model.thought("")
        sample = self.model.encode(sample)
        closers = [at for at, token in enumerate(sample) if token > 255 or chr(token) in '<"\n}[']
        quoted = []
        while len(tokens) < 1500:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if quoted and mask[quoted[0]]:
                token = quoted.pop(0)
            else:
                allowed = list(compress(range(size), mask))
                liked = [token for token in (*b'"]},1', *range(256, size)) if mask[token]]
                token = rng.choice(liked if liked and rng.random() < 0.4 else allowed)
                at = rng.choice(closers)
                quoted = sample[at : at + rng.randint(1, 30)] * (rng.random() < 0.6)
            if token == end:
                return tokens
            tokens.append(token)
            assert matcher.consume_token(token)
        return None


SCHEMA = {
    "type": "object",
    "$defs": {
        "city": {"enum": ["北京", "Oslo", "Oslo 2", "1"]},
        "node": {
            "type": "object",
            "properties": {
                "a:b": {"type": "boolean"},
                "next": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
            },
            "required": ["a:b"],
            "additionalProperties": False,
        },
    },
    "properties": {
        "city": {"$ref": "#/$defs/city"},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "code": {"type": "string", "pattern": "^[a-c/]+\\d$", "maxLength": 4},
        "note": {"type": ["string", "null"]},
        "size": {"anyOf": [{"type": "integer", "minimum": 10}, {"type": "string", "maxLength": 2}]},
        "tree": {"$ref": "#/$defs/node"},
        "pair": {
            "type": "array",
            "prefixItems": [{"const": {"k": [1]}}],
            "items": {"type": "string", "maxLength": 1},
            "minItems": 2,
            "maxItems": 3,
        },
    },
    "required": ["city", "days"],
}
WALK = Tool("walk", parameters=SCHEMA, strict=True)
TIME = Tool("walk_time", strict=True)
RIGHT = {
    "city": "北京",
    "days": 14,
    "code": "a/1",
    "note": ' <a> "b"\n',
    "size": 12,
    "tree": {"a:b": True},
    "pair": [{"k": [1]}, "x"],
}
LEAST = {"city": "Oslo", "days": 1}
WRONG = [
    {"city": "Oslo"},
    LEAST | {"city": "Rome"},
    LEAST | {"days": 15},
    LEAST | {"days": "two"},
    LEAST | {"code": "a1a"},
    LEAST | {"code": "aaaa1"},
    LEAST | {"tree": {}},
    LEAST | {"pair": [{"k": [1]}]},
    LEAST | {"pair": [{"k": [1]}, "x", "y", "z"]},
    LEAST | {"unlisted": 1},
]
ANSWER = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
ANSWER |= {"additionalProperties": False}


def written(model, arguments):
    """Gemma's template leaves a key bare even if it has a colon."""
    text = model.calls(("walk", arguments))
    return text.replace("a:b", '<|"|>a:b<|"|>') if model.name == "gemma4" else text


@every_model
def test_a_required_call_follows_free_reasoning(model):
    grammar = Grammar(model, WALK, TIME, required=True)
    # These two close their reasoning with the tokens that their calls are made of.
    mused = "" if model.name in ("harmony", "kimi_k3") else model.calls(("g", {}))
    thought = model.thought(f"Not {mused} but é")
    for lead in ("", thought):
        assert grammar.admits(lead + written(model, RIGHT))
        assert not grammar.admits(lead + model.says("No."))
    for arguments in WRONG:
        assert not grammar.admits(written(model, arguments)), arguments
    assert not grammar.admits(model.calls(("other", {})))
    assert not grammar.admits(model.dialect.thought[0] + "Never closed.")

    two = model.calls(("walk_time", {}), ("walk", LEAST))
    assert grammar.admits(two) == model.dialect.parallel
    single = Grammar(model, WALK, TIME, required=True, several=False)
    assert single.admits(written(model, LEAST)) and not single.admits(two)


@every_model
def test_strict_tools_allow_text_and_right_calls_only(model):
    grammar = Grammar(model, WALK)
    for lead in ("", model.thought("Hm <b>.")):
        assert grammar.admits(lead + model.says("It is {a} <b>\n[c]."))
        assert grammar.admits(lead + written(model, LEAST))
        assert not grammar.admits(lead + written(model, WRONG[1]))


@every_model
def test_a_json_answer_follows_the_reasoning_or_gives_way_to_a_call(model):
    for tools in ((), (WALK,)):
        grammar = Grammar(model, *tools, answer=json_rule(ANSWER))
        for lead in ("", model.thought("Hm.")):
            assert grammar.admits(lead + model.says('{"n": 1}'))
            assert not grammar.admits(lead + model.says('{"n": 2}'))
            assert grammar.admits(lead + written(model, LEAST)) == bool(tools)


@every_model
def test_the_tokens_that_close_the_reasoning_are_admitted(model):
    prompt = model.dialect.thought[0]
    for tools, answer, output in (
        ((WALK,), None, written(model, LEAST)),
        ((), json_rule(ANSWER), '{"n": 1}' if model.name == "harmony" else model.says('{"n": 1}')),
    ):
        grammar = Grammar(model, *tools, prompt=prompt, required=bool(tools), answer=answer)
        closing = model.parser(tools, prompt).close_reasoning()
        assert grammar.admits([*model.encode("Hm"), *closing, *model.encode(output)])
        assert not grammar.admits(output)


@every_model
def test_random_walks_parse_to_what_was_asked_for(model):
    rng, made = random.Random(0), 0
    for rules, count in (({"required": True}, 4), ({}, 1), ({"answer": json_rule(ANSWER)}, 2)):
        grammar = Grammar(model, WALK, **rules)
        for tokens in filter(None, (grammar.walk(rng) for _ in range(count))):
            _, text, calls = model.parse(tokens, [WALK])
            for _, arguments in calls:
                jsonschema.validate(arguments, SCHEMA | {"additionalProperties": False})
            made += len(calls)
            if rules and calls:
                assert not text.strip()
            elif rules:
                assert "answer" in rules and json.loads(text) == {"n": 1}
    assert made >= 3


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "gemma4", "deepseek_v4", "minimax"])
def test_arguments_that_are_not_json_come_in_any_order_and_once(name):
    model = model_of(name)
    keys = [f"k{n}" for n in range(70)]
    schema = {"properties": dict.fromkeys(keys, {"type": "null"}), "required": keys[:66]}  # noqa: RUF024
    many = Grammar(model, Tool("f", "", schema, True), required=True)
    right = model.calls(("f", dict.fromkeys(["k0", "k1", *reversed(keys[2:])])))
    if name != "gemma4":  # Its template sorts them.
        assert many.admits(right) and not many.admits(right.replace("k9", "k69"))

    schema = {"properties": {"a": {}, "b": {}}, "additionalProperties": {"type": "integer"}}
    grammar = Grammar(model, Tool("f", "", schema, True), required=True)
    call = model.calls(("f", {"b": [{"c": "d"}], "a": "x", "other": 1}))
    assert grammar.admits(call)
    assert not grammar.admits(call.replace("other", "a"))
    assert not grammar.admits(model.calls(("f", {"other": "x"})))


@pytest.mark.parametrize("name", ["hermes", "qwen_xml", "gemma4"])
@pytest.mark.parametrize(
    ("parameters", "enforceable"),
    [
        ({"properties": {"a": {"type": "float"}}}, False),
        ({"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}, False),
        ({"properties": {"a": {"not": {"type": "null"}}}}, False),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, False),
        ({"properties": ["a"]}, False),
        ({"properties": {}, "required": ["a"]}, True),
        ({"properties": {}, "allOf": [{"properties": {"a": {}}, "required": ["a"]}]}, True),
        ({"anyOf": [{"required": ["b"]}, {"required": ["a"]}]}, True),
        ({"properties": {"a": {"anyOf": [{"$ref": "#"}, {"type": "integer"}]}}}, True),
    ],
    ids=range(9),
)
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(name, parameters, enforceable):
    model = model_of(name)
    call = model.calls(("f", {"a": 1}))
    assert Grammar(model, Tool("f", "", parameters), required=True).admits(call)
    strict = Tool("f", "", parameters, strict=True)
    if enforceable:
        assert Grammar(model, strict, required=True).admits(call)
    else:
        with pytest.raises(InputError, match="cannot be enforced"):
            Grammar(model, strict, required=True)


@pytest.mark.parametrize("name", ["hermes", "glm", "gemma4"])
def test_schemas_past_the_limits_are_refused(name):
    model = model_of(name)

    def constrain(*schemas):
        tools = [Tool(f"f{n}", "", schema, True) for n, schema in enumerate(schemas)]
        model.convention.constraint(model.tokenizer, [1], AnswerRules(tools))

    for count in (1, 4):
        with pytest.raises(InputError, match="over 1048576 characters"):
            constrain(*[{"properties": {"a": {"const": "a" * (2**20 // count)}}}] * count)
    if name != "hermes":
        with pytest.raises(InputError, match="too many alternatives"):
            constrain({"allOf": [{"anyOf": [{}, {}]}] * 40})


def test_blanks_that_models_put_before_an_answer_are_admitted():
    model, answer = model_of("glm"), json_rule(ANSWER)
    assert Grammar(model, answer=answer).admits('\n<think>a</think>\n\n{"n": 1}')
    closed = Grammar(model, answer=answer, prompt="<think></think>")
    assert closed.admits('\n{"n": 1}') and not closed.admits('<think>a</think>{"n": 1}')
    assert not closed.admits("\n" * 30 + '{"n": 1}')
    begun = Grammar(model, answer=answer, prompt="<think>So", continues=True)
    assert begun.admits(' on.</think>{"n": 1}')


def test_other_added_tokens_may_stand_in_free_text():
    model = Model("hermes", [*DIALECTS["hermes"].tokens.split(), "<td>", "<|pad|>"])
    grammar = Grammar(model, WALK)
    assert grammar.admits("<think><td></think><td>") and not grammar.admits("<|pad|>")
    model = Model("gemma4", [*DIALECTS["gemma4"].tokens.split(), "<td>"])
    assert Grammar(model, WALK).admits(written(model, LEAST | {"note": "a<td>b"}))


def test_the_engines_compiler_builds_them():
    tokenizer = byte_tokenizer(["<think>", "</think>", "<end>"])
    convention = model_of("glm").convention
    prompt, end = tokenizer.encode("<think>"), tokenizer.added_tokens["<end>"]
    loose = Tool("f", "", {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}})
    constraint = convention.constraint(tokenizer, prompt, AnswerRules([WALK, loose], required=True))
    grammars = Grammars(tokenizer, tokenizer.size, frozenset([end]))
    try:
        matcher = asyncio.run(grammars.compile(lambda c: c.matcher(constraint.grammar(c))))
    finally:
        grammars.close()
    allowed = int.from_bytes(matcher.first_mask.allowed, "little")
    assert allowed >> tokenizer.added_tokens["</think>"] & 1 and not allowed >> end & 1


IRREGULAR = (
    # They leave out markup, or add some.
    *("call-inside-think", "bare-function", "bare-function-parallel", "missing-close-parameter"),
    *("self-closing-invoke", "id-without-functions-prefix", "noise-between-markers"),
    *("empty-tool-section", "commentary-content-only"),
    # They go on after the token that ends the turn.
    *("call-end-terminated", "sequential-calls", "call-then-final", "marker-in-reasoning"),
    # The tool, or its argument, is not listed.
    *("builtin-python-recipient", "k3-vllm-call-thinking-disabled"),
)


@pytest.mark.parametrize("family", PUBLIC_FAMILIES)
def test_the_well_formed_public_cases_are_admitted(family):
    refused = []
    for case in public_cases(family):
        if "expected" not in case or "truncated" in case["tags"]:
            continue
        model = model_of(public_model(family, case).name)
        called = {call["name"] for call in case["expected"]["tool_calls"]}
        tools = [tool for tool in public_tools(case) if tool.name in called or not called]
        grammar = Grammar(model, *tools, prompt=case["prompt_tail"])
        if grammar.admits(case["raw_output"]):
            continue
        # In a JSON string, a marker has to be spelled with ordinary tokens.
        before, found, after = case["raw_output"].partition("{")
        inside, _, after = after.rpartition("}")
        spelled = [*model.encode(before), *f"{{{inside}}}".encode(), *model.encode(after)]
        if not (found and case["id"].endswith("marker-in-arguments") and grammar.admits(spelled)):
            refused.append(case["id"])
    assert [each for each in refused if not each.endswith(IRREGULAR)] == []
