"""`/v1/embeddings`."""

import json

import numpy as np
import openai
import pytest

from ggufsmith.convert import convert
from support.embedders import LIMIT, TEXTS, embedder
from support.serving import ask, send, sequences, serving
from support.waiting import wait_for

EMBED = "/v1/embeddings"


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    convert(embedder(folder / "source"), folder / "model.gguf", type="F32")
    with serving(folder / "model.gguf", max_body=100_000) as client:
        yield client


@pytest.mark.parametrize("format", ["float", openai.omit], ids=["float", "base64"])
@pytest.mark.parametrize(
    "given", [TEXTS, "Hello", [2, 50, 3], [[2, 50, 3], [2, 3]]], ids=lambda x: str(x)[:9]
)
def test_the_vectors_are_the_librarys(vectors, given, format):
    """Unless it is told otherwise, the client asks for base64 and decodes it."""
    answer = vectors.embeddings.create(model="any", input=given, encoding_format=format)
    expected = np.atleast_2d(vectors.served.embed(given))
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    assert [each.index for each in answer.data] == list(range(len(expected)))


def test_dimensions_a_prompt_and_usage(vectors):
    options = {"dimensions": 8, "prompt_name": "query"}
    body = {"input": ["Hello", TEXTS[-1]], "encoding_format": "base64"} | options
    found = ask(vectors, EMBED, json.dumps(body))[1]
    assert [len(each["embedding"]) for each in found["data"]] == [44, 44]
    answer = vectors.embeddings.create(model="any", input="Hello", extra_body=options)
    assert answer.data[0].embedding == pytest.approx(vectors.served.embed("Hello", **options))
    tokens = answer.usage.prompt_tokens + LIMIT
    assert found["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "empty"),
        ({"input": None}, "input"),
        ({"input": [512]}, "vocabulary"),
        ({"input": [5] * (LIMIT + 1)}, "context"),
        ({"input": ["a"] * 2049}, "limit of 2,048"),
        ({"dimensions": 65}, "dimensions"),
        ({"encoding_format": "bytes"}, "encoding_format"),
        ({"embd_normalize": -1}, "embd_normalize"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
        ({"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_part(vectors, fields, cause):
    status, found = ask(vectors, EMBED, json.dumps({"input": "Hello"} | fields))
    assert status == 400 and cause in found["error"]["message"]


def test_texts_wait_in_the_queue_and_leave_with_their_client(vectors, gate):
    body = json.dumps({"input": ["a"] * 4})
    waiting = send(vectors, EMBED, body)
    wait_for(lambda: sequences(vectors) == 4)
    assert ask(vectors, EMBED, body)[0] == 429
    waiting.close()
    wait_for(lambda: sequences(vectors) == 0)


def test_each_kind_of_model_refuses_the_others_routes(vectors, client):
    with pytest.raises(openai.BadRequestError, match="is a language model"):
        client.embeddings.create(model="any", input="Hello")
    for path in "/v1/completions", "/v1/chat/completions":
        status, found = ask(vectors, path, "{}")
        assert status == 400 and "use /v1/embeddings" in found["error"]["message"]
