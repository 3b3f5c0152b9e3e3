"""Web pages and keys."""

import pytest

from ggufsmith.serve.access import as_browsers_send
from support.command import refusal
from support.serving import ask, send, serving
from support.tiny import tiny

BODY = b'{"prompt": "Hi", "max_tokens": 1}'


def test_only_the_servers_own_origin_is_let_in_unasked(client):
    port = client.base_url.port
    foreign = "null", "https://page.example", f"http://page.example:{port}", "http://localhost:3"
    for origin in (*foreign, f"http://localhost:{port}.page.example"):
        for path, body in ("/v1/completions", BODY), ("/health", None), ("/v1/models", None):
            status, answer = ask(client, path, body, Origin=origin, Host=origin.split("/")[-1])
            assert (status, answer["error"]["code"]) == (403, "origin_not_allowed")
    assert ask(client, "/v1/completions", BODY, Origin=f"http://localhost:{port}")[0] == 200
    assert ask(client, "/v1/completions", BODY, Host="proxy.example")[0] == 200


@pytest.mark.parametrize(("named", "other"), [("HTTPS://Page.example:443/", 403), ("*", 200)])
def test_a_named_page_may_ask_and_read_the_answer(named, other):
    page = "https://page.example"
    asking = {"Access-Control-Request-Method": "POST", "Authorization": ""}
    asking |= {"Access-Control-Request-Headers": "authorization,content-type"}
    asking |= {"Access-Control-Request-Private-Network": "true"}
    with serving(origins=(as_browsers_send(named),)) as client:
        for method, headers, status in (
            ("OPTIONS", asking, 200),
            ("POST", {}, 200),
            ("POST", {"Authorization": "wrong"}, 401),
        ):
            connection = send(client, "/v1/completions", BODY, method, Origin=page, **headers)
            response = connection.getresponse()
            connection.close()
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] in (page, "*")
        assert ask(client, "/health", Origin="http://page.example")[0] == other


@pytest.mark.parametrize(
    "origin", ["", "localhost:3000", "http://a/b", "https://*.a", "http://a:x"]
)
def test_what_no_browser_sends_is_refused(origin):
    assert "no origin" in refusal("serve", tiny().gguf(), "--allow-origin", origin)


@pytest.mark.parametrize("origin", ["file://", "app://.", "tauri://localhost"])
def test_a_desktop_programs_origin_can_be_named(origin):
    assert as_browsers_send(origin) == origin


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_is_never_no_key(monkeypatch, key):
    assert "empty" in refusal("serve", tiny().gguf(), "--api-key", key)
    monkeypatch.setenv("GGUFSMITH_API_KEY", key)
    assert "unset GGUFSMITH_API_KEY" in refusal("serve", tiny().gguf())
