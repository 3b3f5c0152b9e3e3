"""What the real `openai` client gets."""

import numpy as np
import pytest

from support.measures import log_softmax
from support.releases import same_tokenizers
from support.tiny import IDS, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 256


def test_a_completion_is_the_librarys_with_every_option(client, model):
    options = {"max_tokens": 20, "temperature": 1.3, "top_p": 0.9, "seed": 3, "stop": ["zzz"]}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {300: 4}}
    more = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    expected = model.generate("Hello", **options, **more)
    answer = client.completions.create(model="tiny", prompt="Hello", **options, extra_body=more)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (expected.text, "length", None)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        20,
    )
    assert answer.object == "text_completion"


@pytest.mark.parametrize("prompts", [["Hello", "Good night"], [IDS[:3], IDS]], ids=["text", "ids"])
def test_several_prompts_and_completions_stream_as_they_answer(client, model, prompts):
    options = {"n": 2, "seed": 1, "max_tokens": 9}
    expected = [result for results in model.generate(prompts, **options) for result in results]
    whole = client.completions.create(model="tiny", prompt=prompts, **options)
    assert [choice.text for choice in whole.choices] == [result.text for result in expected]
    *chunks, last = client.completions.create(
        model="tiny", prompt=prompts, stream=True, stream_options={"include_usage": True}, **options
    )
    for index, result in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.text for choice in own) == result.text
        assert len(own) >= result.completion_tokens
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [result.finish_reason]
    total = expected[0].prompt_tokens + expected[2].prompt_tokens
    total += sum(result.completion_tokens for result in expected)
    assert last.usage.total_tokens == whole.usage.total_tokens == total


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_are_transformers(client, max_tokens):
    answer = client.completions.create(
        model="tiny", prompt=IDS, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    logprobs, reference = answer.choices[0].logprobs, log_softmax(tiny().logits())
    expected = [*reference[np.arange(len(IDS) - 1), IDS[1:]], *[reference[-1].max()] * max_tokens]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.01)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(reference.max(-1)[: len(expected)], abs=0.01)


def test_offsets_point_at_their_tokens(client, model):
    word = model.tokenizer.encode("the", add_special=False)[0]
    (choice,) = client.completions.create(
        model="tiny", prompt="Hello </s> you", echo=True, logprobs=0, logit_bias={word: 100}
    ).choices
    assert choice.text.startswith("Hello </s> you ")
    pairs = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert pairs[0] == ("<s>", 0) and pairs[1][1] == 0
    assert all(choice.text.startswith(token, offset) for token, offset in pairs[2:])


@same_tokenizers()
def test_a_chat_is_prompted_with_the_ids_of_apply_chat_template(client, gate):
    import transformers

    gate.open()
    reference = transformers.AutoTokenizer.from_pretrained(tiny().folder)
    ids = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    usage = client.chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=1).usage
    computed = np.concatenate([batch.tokens for batch in gate.batches]).tolist()
    assert (usage.prompt_tokens, computed) == (
        len(ids),
        ids[usage.prompt_tokens_details.cached_tokens :],
    )
    usage = client.chat.completions.create(model="tiny", messages=MESSAGES, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == len(ids) - 1


def test_a_chat_answers_and_streams_as_the_library_does(client, model):
    expected = model.chat(MESSAGES, max_tokens=8, logprobs=2)
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello there"}]},
    ]
    request = {"model": "tiny", "messages": messages, "max_completion_tokens": 8}
    (choice,) = client.chat.completions.create(**request, logprobs=True, top_logprobs=2).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    for entry, truth in zip(choice.logprobs.content, expected.logprobs, strict=True):
        assert bytes(entry.bytes) == model.tokenizer.token_bytes(truth.token)
        assert [top.logprob for top in entry.top_logprobs] == list(truth.top.values())
    with client.chat.completions.stream(**request, stop=expected.text[-2:]) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.message.content == expected.text[: expected.text.index(expected.text[-2:])]
    assert (streamed.message.role, streamed.finish_reason) == ("assistant", "stop")


def test_offsets_count_the_space_after_an_echoed_bos(client, model):
    ids = model.tokenizer.encode("Hello to you")
    (choice,) = client.completions.create(
        model="tiny", prompt=ids, echo=True, logprobs=0, max_tokens=0
    ).choices
    pairs = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(token, offset) for token, offset in pairs)
