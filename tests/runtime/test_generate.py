import json
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

import ggufsmith
from ggufsmith import Error
from ggufsmith.checkpoint.folder import open_checkpoint
from ggufsmith.checkpoint.view import as_weights
from ggufsmith.runtime.sampling import Sampler
from ggufsmith.text import keys
from support.measures import log_softmax, mean_kl
from support.releases import same_tokenizers
from support.running import altered_file
from support.tiny import IDS, tiny

PROMPT = IDS[:10]


def test_greedy_tokens_logits_and_logprobs_are_transformers(model):
    result = model.generate(
        PROMPT, max_tokens=12, ignore_eos=True, logits=True, logprobs=3, prompt_logprobs=0
    )
    reference = tiny().logits(PROMPT + result.tokens[:-1])
    assert result.tokens == reference[9:].argmax(-1).tolist()
    assert (result.finish_reason, result.prompt_tokens, result.completion_tokens) == (
        "length",
        10,
        12,
    )
    assert mean_kl(reference[9:], result.logits) <= 1e-4
    entries = result.prompt_logprobs + result.logprobs
    assert [entry.token for entry in entries] == PROMPT[1:] + result.tokens
    for entry, row in zip(entries, log_softmax(reference), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token], abs=0.01)
    assert list(result.logprobs[0].top) == (-reference[9]).argsort()[:3].tolist()


def test_the_text_continues_the_prompt_and_streams_the_same(model):
    tokenizer = model.tokenizer
    word = tokenizer.encode("the", add_special=False)[0]
    options = {"max_tokens": 6, "logit_bias": {word: 100}}
    result = model.generate("Hello", **options)
    assert result.text.startswith(" ")
    whole = tokenizer.decode(tokenizer.encode("Hello") + result.tokens, skip_special=True)
    assert "Hello" + result.text == whole
    stream = model.stream("Hello", **options)
    assert "".join(stream) == result.text
    assert stream.result == result


def test_the_end_token_stops_unless_it_is_ignored(model):
    eos = model.tokenizer.eos_id
    result = model.generate(PROMPT, max_tokens=3, logit_bias={eos: 100})
    assert (result.text, result.tokens, result.finish_reason) == ("", [eos], "stop")
    result = model.generate(PROMPT, max_tokens=3, logit_bias={eos: 100}, ignore_eos=True)
    assert (result.tokens, result.finish_reason) == ([eos] * 3, "length")


def test_a_stop_string_that_spans_tokens_is_never_streamed(model):
    options = {"max_tokens": 30, "ignore_eos": True}
    pieces = list(model.stream(PROMPT, **options))
    whole, stop = "".join(pieces), pieces[8][-1] + pieces[9] + pieces[10][0]
    stream = model.stream(PROMPT, stop=["never written", stop], **options)
    assert "".join(stream) == whole[: whole.index(stop)]
    assert stream.result.finish_reason == "stop"


def test_each_prompt_has_its_own_seed_and_each_completion_differs(model):
    options = {"max_tokens": 8, "top_p": 0.95, "ignore_eos": True}
    first, second = model.generate([PROMPT, PROMPT], seed=[1, -2], n=3, **options)
    assert len({tuple(result.tokens) for result in first + second}) == 6
    assert model.generate(PROMPT, seed=1, n=3, **options) == first
    assert model.generate(PROMPT, seed=-2, **options) == second[0]
    assert model.generate(PROMPT, **options) != model.generate(PROMPT, **options)


@pytest.mark.parametrize(
    ("config", "same_as"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": False, "top_p": 0.5, "temperature": 2}, {"temperature": 0}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"do_sample": True, "temperature": 2, "top_k": 5}, {"temperature": 2, "top_k": 5}),
    ],
)
def test_defaults_come_from_the_generation_config(model, tmp_path, config, same_as):
    folder = tiny().copy(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    options = {"max_tokens": 12, "seed": 0 if config else None}
    with ggufsmith.Model(as_weights(open_checkpoint(folder))) as configured:
        assert configured.generate(PROMPT, **options) == model.generate(
            PROMPT, **options, **same_as
        )


def test_a_full_context_is_a_finish_reason():
    with ggufsmith.load(tiny().gguf(), context=14, threads=1) as model:
        for length, written in ((10, 4), (14, 0)):
            result = model.generate(IDS[:length], max_tokens=None, ignore_eos=True)
            assert (len(result.tokens), result.finish_reason) == (written, "length")
        with pytest.raises(Error, match=r"15 tokens do not fit the context of 14; .* larger"):
            model.generate(IDS[:15])


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, 512], "512 is not in the vocabulary"),
        ([-1], "-1 is not in the vocabulary"),
        ([1 << 40], "not in the vocabulary"),
        ([1.5], "not in the vocabulary"),
        (None, "cannot be None"),
        (b"text", "cannot be"),
        ([1] * 257, "do not fit"),
    ],
)
def test_a_bad_prompt_is_an_error(model, prompt, cause):
    in_a_batch = lambda prompt: model.generate([[1], prompt])  # noqa: E731
    for call in (model.generate, model.stream, model.logits, in_a_batch):
        with pytest.raises(Error, match=cause):
            call(prompt)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": 0.5},
        {"max_tokens": -1},
        {"repetition_penalty": 0},
        {"logit_bias": {512: 1}},
        {"logit_bias": {5: float("inf")}},
        {"logit_bias": [5]},
        {"stop": ""},
        {"seed": [1, 2]},
        {"seed": 0.5},
        {"n": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_an_error_that_names_it(model, option):
    with pytest.raises(Error, match=next(iter(option))):
        model.generate(PROMPT, **option)


def test_a_misspelled_option_is_not_ignored(model):
    with pytest.raises(TypeError, match="max_new_tokens"):
        model.generate(PROMPT, max_new_tokens=3)


def test_arrays_are_prompts_too(model):
    expected = model.generate(PROMPT, max_tokens=3)
    assert model.generate(np.array(PROMPT), max_tokens=3) == expected
    assert model.generate(np.array([PROMPT, PROMPT]), max_tokens=3) == [expected] * 2


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_a_position_past_a_learned_table_is_an_error(name):
    path = tiny(name).gguf(layout="native")
    with ggufsmith.load(path, threads=1) as model, model.session() as session:
        session.feed([5] * model.context)
        with pytest.raises(Error, match="do not fit"):
            session.feed([5])
    with pytest.raises(Error, match="learned only"):
        ggufsmith.load(path, context=model.context + 1)


def test_text_is_scored_as_it_is_tokenized_after_its_prompt(model):
    prompt, whole = map(model.tokenizer.encode, ("The cat", "The cat sat down"))
    first, second = model.score("The cat", [" sat down", " ran"])
    assert first == model.score(prompt, whole[len(prompt) :]) != second
    assert not first.greedy
    assert model.score(prompt, model.generate(prompt, max_tokens=4).tokens).greedy
    with pytest.raises(Error, match="continuation is empty"):
        model.score("The cat", "")


@same_tokenizers()
def test_a_chat_is_prompted_with_the_ids_of_apply_chat_template(model, steps):
    import transformers

    messages = [{"role": "user", "content": "Hello there"}]
    reference = transformers.AutoTokenizer.from_pretrained(tiny().folder)
    ids = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    result = model.chat(messages, max_tokens=5)
    assert np.concatenate([batch.tokens for batch in steps])[: result.prompt_tokens].tolist() == ids
    assert "".join(model.chat(messages, max_tokens=5, stream=True)) == result.text


def test_a_chat_stops_at_every_end_of_turn_token():
    with ggufsmith.load(tiny("gemma2").gguf(), threads=1) as model:
        for token in ("<eos>", "<end_of_turn>"):
            (id,) = model.tokenizer.encode(token, add_special=False)
            result = model.chat([{"role": "user", "content": "Hi"}], logit_bias={id: 100})
            assert (result.tokens, result.finish_reason) == ([id], "stop")


def test_the_public_names_come_without_numpy_until_they_are_used():
    code = "import sys, ggufsmith.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(callable(getattr(ggufsmith, name)) for name in ggufsmith.__all__)
    assert len(ggufsmith.load_tokenizer(tiny().gguf())) == 512


def test_a_control_token_can_be_a_stop_string(model):
    result = model.generate(PROMPT, max_tokens=5, stop="<s>", logit_bias={1: 100})
    assert (result.tokens, result.finish_reason) == ([1], "stop")


def test_a_stop_may_have_the_whitespace_that_its_control_token_swallows(tmp_path):
    flags = np.where(np.arange(512) == 1, keys.Flag.RSTRIP, 0).astype(np.int32)
    path = altered_file(tmp_path / "m.gguf", tiny().gguf(), {keys.OWN_FLAGS: flags})
    with ggufsmith.load(path) as model:
        assert model.generate(PROMPT, max_tokens=5, stop="<s>\n", logit_bias={1: 100}).tokens == [1]


def test_asking_for_several_samples_overrules_a_greedy_config(tmp_path):
    folder = tiny().copy(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    with ggufsmith.load(folder) as model:
        first, second = model.generate(PROMPT, n=2, max_tokens=12, seed=0)
    assert first != second


@pytest.mark.parametrize(
    "option",
    [
        {"device": 0},
        {"threads": "2"},
        {"cache_bytes": "much"},
        {"backend": "ggml", "gpu_layers": "3"},
    ],
)
def test_a_loading_option_of_the_wrong_kind_is_an_error(option):
    with pytest.raises(Error):
        ggufsmith.load(tiny().gguf(), **option)


def test_a_message_may_have_text_parts_and_no_others(model):
    def render(content):
        return model.tokenizer.render_chat([{"role": "user", "content": content}])

    assert render([{"type": "text", "text": "Hi"}]) == render("Hi")
    with pytest.raises(Error, match="image_url"):
        render([{"type": "image_url", "image_url": {}}])


def test_a_misspelt_option_is_told_its_nearest(model):
    with pytest.raises(TypeError, match="'max_new_tokens'; did you mean 'max_tokens'"):
        model.generate("Hello", max_new_tokens=3)


@pytest.mark.parametrize("stop", ["<s> cat", "at<s>", "<s><s>"])
def test_a_stop_string_may_mix_control_tokens_and_text(model, monkeypatch, stop):
    the, cat = (model.tokenizer.encode(word, add_special=False) for word in ("the", "cat"))
    script = iter([*the, 1, *the, 1, *cat, 1, 1, *the * 9])
    monkeypatch.setattr(Sampler, "pick", lambda *_: next(script))
    result = model.generate(PROMPT, max_tokens=len(3 * the + cat) + 4, stop=stop)
    text = {"<s> cat": " the the", "at<s>": " the the c", "<s><s>": " the the cat"}[stop]
    assert (result.text, result.finish_reason) == (text, "stop")


@pytest.mark.parametrize("space_prefix", ["first", "missing", "always"])
@pytest.mark.parametrize("add_eos", [False, True])
def test_only_the_continuations_own_text_is_scored(tmp_path, space_prefix, add_eos):
    changes = {keys.OWN + "space_prefix": space_prefix, keys.ADD_EOS: add_eos}
    with ggufsmith.load(altered_file(tmp_path / "m.gguf", tiny().gguf(), changes)) as model:
        ids = [1, *model.tokenizer.encode("The cat", add_special=False)]
        for prompt, text in product(("The cat", ids), ("7", " sat")):
            tokens = model.score(prompt, text).tokens
            assert b"".join(map(model.tokenizer.token_bytes, tokens)) == text.encode()
        assert model.score([1], "The cat").tokens == ids[1:]
