import pickle

import pytest

import ggufsmith
from ggufsmith.errors import Error, TransientError
from ggufsmith.serve.refusals import Refusal


def test_the_line_is_made_of_the_fields_that_there_are():
    assert str(Error("is empty", "fill it", file="a\n.txt")) == "a\\n.txt: is empty; fill it"
    assert Error("is empty").args == Error(message="is empty").args == ("is empty",)


def test_fields_reach_another_process():
    sent = TransientError("broke off", "try again", file="owner/repo")
    got = pickle.loads(pickle.dumps(sent))
    assert (type(got), str(got), vars(got)) == (TransientError, str(sent), vars(sent))


def test_a_path_that_looks_like_a_message_stays_whole(tmp_path):
    path = tmp_path / "one: two; three.gguf"
    path.write_bytes(b"no model")
    with pytest.raises(Error) as caught:
        ggufsmith.load(path)
    assert (caught.value.file, caught.value.cause) == (path, "not a GGUF file")
    assert Refusal.of(caught.value).body()["error"]["message"].startswith("the model: not a GGUF")
