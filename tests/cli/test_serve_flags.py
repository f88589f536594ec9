"""Keys, names and origins, from flags, config files and the environment."""

import shlex

import pytest

from raysharded import InputError
from raysharded.cli.parser import build_parser, options_from
from raysharded.config import ADMIN_KEY_VARIABLE, KEY_VARIABLE, ServeOptions

ONE, TWO = "1" * 16, "2," * 8


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for variable in (KEY_VARIABLE, ADMIN_KEY_VARIABLE):
        monkeypatch.delenv(variable, raising=False)


def serve(line):
    return options_from(build_parser().parse_args(["serve", *shlex.split(line)]), ServeOptions)


def test_flags_repeat_and_a_comma_separates_nothing():
    options = serve(
        "--api-key a,b --admin-key z --api-key c m --served-name 'x, y' b --served-name c b "
        "--cors-origins http://a http://b http://c --cors-origins http://d"
    )
    assert (options.model, options.api_key, options.admin_keys) == ("m", ("a,b", "c"), ("z",))
    assert (options.name, options.names) == ("x, y", ("x, y", "b", "c"))
    assert options.cors_origins == tuple(f"http://{host}" for host in "abcd")


@pytest.mark.parametrize(("written", "read"), [("a,b", ("a,b",)), ("[a, b]", ("a", "b"))])
def test_a_config_file_has_a_string_or_a_list(tmp_path, written, read):
    lines = (f"{name}: {written}\n" for name in ("api_key", "admin_key", "served_name"))
    (path := tmp_path / "config.yaml").write_text("version: 1\nmodel: m\n" + "".join(lines))
    options = serve(f"--config {path}")
    assert options.api_key == options.admin_key == options.names == read


@pytest.mark.parametrize(
    ("text", "keys"),
    [("a,b\n", ("a,b",)), (f"{ONE} {TWO}", (ONE, TWO)), (f"{ONE}\r\n{TWO}\n", (ONE, TWO))],
)
def test_a_variable_has_one_key_or_several(monkeypatch, text, keys):
    monkeypatch.setenv(KEY_VARIABLE, text)
    assert serve("m").all_keys == keys
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, text)
    assert (serve("m --api-key k").all_keys, serve("m").admin_keys) == (("k", *keys), keys)


@pytest.mark.parametrize("variable", [KEY_VARIABLE, ADMIN_KEY_VARIABLE])
@pytest.mark.parametrize("text", ["", "\n", "correct horse", f"Bearer {ONE}", f"{ONE} {TWO}é"])
def test_a_bad_variable_is_named_and_not_shown(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(InputError, match=variable) as caught:
        serve("m")
    assert not any(word in str(caught.value) for word in text.split())


@pytest.mark.parametrize("keys", [[], [ONE, None], [ONE, ""], [[ONE]], {ONE: "alice"}], ids=str)
@pytest.mark.parametrize("setting", ["api_key", "admin_key"])
def test_a_bad_list_of_keys_is_refused_and_not_shown(setting, keys):
    with pytest.raises(InputError, match=setting) as caught:
        ServeOptions(model="m", **{setting: keys})
    assert ONE not in str(caught.value)


def test_a_second_key_without_its_flag_is_not_shown():
    with pytest.raises(InputError, match="repeat the flag") as caught:
        serve(f"m --api-key {ONE} {TWO}")
    assert TWO not in str(caught.value)


def test_no_adapter_has_one_of_the_names():
    with pytest.raises(InputError, match="both called 'b'"):
        serve("m --served-name a b --adapter b=folder")


@pytest.mark.parametrize(
    ("written", "origin"),
    [
        ("HTTPS://Chat.Test:443/", "https://chat.test"),
        ("http://localhost:443", "http://localhost:443"),
        ("http://[::1]:3000", "http://[::1]:3000"),
        ("app://obsidian.md", "app://obsidian.md"),
    ],
)
def test_an_origin_is_spelled_as_browsers_do(written, origin):
    assert serve(f"m --cors-origins {written}").cors_origins == (origin,)


@pytest.mark.parametrize(
    "written",
    [
        *("chat.test", "localhost:3000", "null", "file://", "https://*.test", "https://a/chat"),
        *("https://a?b", "https://me@a", "http://a:0", "http://a:65536", "https://bücher.test"),
    ],
)
def test_what_is_no_origin_is_refused(written):
    with pytest.raises(InputError, match=r"cors_origins: .* is not an origin"):
        serve(f"m --cors-origins {written}")


def test_any_origin_needs_a_key():
    assert serve("m --cors-origins * --admin-key k").cors_origins == ("*",)
    with pytest.raises(InputError, match=f"every web page.*{KEY_VARIABLE}"):
        serve("m --cors-origins *")
