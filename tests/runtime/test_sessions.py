from dataclasses import replace

import pytest

import ggufsmith
from ggufsmith import Error
from ggufsmith.container.reader import read_gguf
from ggufsmith.container.weights import Tensor
from ggufsmith.container.writer import write_gguf
from ggufsmith.quant.codec import floats
from ggufsmith.runtime import session_file
from support.measures import mean_kl
from support.running import altered_file
from support.tiny import IDS, tiny


@pytest.fixture
def saved(model, tmp_path):
    with model.session() as session:
        session.feed(IDS[:-1])
        session.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_rewinding_counts_from_either_end(model):
    session = model.session()
    session.feed(IDS)
    session.rewind(-8)
    assert session.tokens == IDS[:40]
    with pytest.raises(Error, match="from -40 to 40"):
        session.rewind(41)
    session.rewind(0)
    assert (session.feed([9]) == model.logits([9])[0]).all()


def test_resuming_computes_nothing_again(model, saved, steps):
    model.session(saved).fork().feed(IDS[-1:])
    assert [len(batch.tokens) for batch in steps] == [1]


def test_a_session_resumes_on_another_back_end(saved):
    with ggufsmith.load(tiny().gguf(), backend="numpy") as model:
        assert mean_kl(tiny().logits()[-1], model.session(saved).feed(IDS[-1:])) <= 1e-4


def test_an_empty_session_forks_and_saves_over_an_earlier_one(model, saved):
    model.session().fork().save(saved)
    assert model.session(saved).tokens == []


def test_saving_never_overwrites_another_kind_of_file(model):
    with pytest.raises(Error, match="no saved session"):
        model.session().save(tiny().gguf())


def test_a_fine_tune_refuses_the_base_models_session(saved):
    weights, name = read_gguf(tiny().gguf()), "blk.1.attn_k.weight"
    tensors = {**weights.tensors, name: Tensor.of(name, 1.01 * floats(weights.tensors[name]))}
    with pytest.raises(Error, match="another model"):
        ggufsmith.Model(replace(weights, tensors=tensors)).session(saved)


def test_a_session_longer_than_the_context_is_refused(saved):
    with pytest.raises(Error, match="do not fit"):
        ggufsmith.load(tiny().gguf(), context=20).session(saved)


def test_one_from_before_the_key_for_gelu_opens_with_its_checkpoint(tmp_path):
    path = tiny("gpt2", activation_function="gelu").gguf()
    old = altered_file(tmp_path / "old.gguf", path, {"gpt2.feed_forward.gelu_with_erf": None})
    with ggufsmith.load(old) as model, model.session() as session:
        session.feed(IDS)
        session.save(tmp_path / "saved")
    with ggufsmith.load(path) as model:
        assert model.session(tmp_path / "saved").tokens == IDS


def test_a_newer_version_is_refused(model, saved):
    weights = read_gguf(saved)
    newer = session_file.VERSION + 1
    write_gguf(saved, replace(weights, metadata=weights.metadata | {"session.version": newer}))
    with pytest.raises(Error, match=f"version {newer}"):
        model.session(saved)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:-100] + bytes(100), lambda data: b""]
)
def test_a_damaged_file_is_refused(model, saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(Error, match="new session"):
        model.session(saved)


def test_a_closed_session_refuses_to_go_on(model):
    with model.session() as session:
        session.feed(IDS)
    with pytest.raises(Error, match="session is closed"):
        session.feed([1])
