"""Chat templates: transformers' prompts, messages that stay text, and the sandbox."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggufsmith.errors import Error
from ggufsmith.text import keys
from support import peers
from support.tokenizer_folders import CHATML, Folder, tokenizer_of


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)]


TALK = chat(" Héllo,  smith <td> [", "Yes?\n", "Make 12 nails\n\n1. 🙂 <")
FOLDERS = {
    "llama": lambda p: Folder(p, "llama"),
    "chatml": lambda p: (
        Folder(p, "llama")
        .add("<|im_start|>")
        .add("<|im_end|>")
        .settings(chat_template=CHATML, legacy=True)
    ),
    "gemma": lambda p: Folder(p, "gemma"),
    "opt": lambda p: Folder(p, "opt").settings(
        chat_template="{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    ),
    "smollm2": lambda p: Folder(p, peers.SMOLLM2),
}


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    metadata = Folder(tmp_path_factory.mktemp("chat"), "gemma").keys()
    return lambda template: tokenizer_of(metadata | {keys.CHAT_TEMPLATE: template})


@pytest.mark.parametrize("name", FOLDERS)
def test_prompts_equal_those_of_transformers(name, tmp_path):
    folder = FOLDERS[name](tmp_path)
    ours, reference = folder.ours(), folder.reference()
    for messages in (TALK, TALK[:2], TALK[:1]):
        for prompt in (True, False):
            expected = reference.apply_chat_template(messages, add_generation_prompt=prompt)
            assert ours.encode_chat(messages, prompt) == expected["input_ids"]


def test_real_templates_render_as_in_transformers(with_template, tmp_path):
    reference = Folder(tmp_path, "gemma").reference()
    paths = sorted((peers.source() / "models" / "templates").glob("*.jinja"))
    families = (
        "google-gemma-2",
        "meta-llama",
        "Qwen-Qwen",
        "mistralai",
        "microsoft",
        "NousResearch",
        "HuggingFaceTB",
        "ibm-granite",
        "Mistral-Small",
        "openai",
    )
    paths = [path for path in paths if path.name.startswith(families)]
    compared = 0
    for path in paths:
        template = path.read_text(encoding="utf-8")
        try:
            expected = reference.apply_chat_template(
                TALK, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except TypeError:  # it needs a list of tools
            continue
        assert with_template(template).render_chat(TALK) == expected, path.name
        compared += 1
    assert compared >= 14


def test_a_chat_has_exactly_one_bos(tmp_path):
    tokenizer = Folder(tmp_path, "gemma").ours()
    assert tokenizer.encode_chat(TALK).count(tokenizer.bos_id) == 1
    assert tokenizer.encode(
        tokenizer.render_chat(TALK), add_special=False
    ) == tokenizer.encode_chat(TALK)


def test_a_template_sees_no_bos_where_the_tokenizer_names_none(tmp_path):
    folder = Folder(tmp_path, "gpt2").settings(bos_token=None, chat_template="{{ bos_token }}a")
    assert (
        folder.ours().render_chat(TALK)
        == folder.reference().apply_chat_template(TALK, tokenize=False)
        == "a"
    )


@pytest.mark.parametrize("name", FOLDERS)
def test_control_tokens_in_a_message_stay_text(name, tmp_path):
    tokenizer = FOLDERS[name](tmp_path).ours()

    def control(ids):
        return [id for id in ids if not tokenizer.decode([id, id], skip_special=True)]

    harmless = control(tokenizer.encode_chat(chat("Hi")))
    typed = "a" + "<".join(tokenizer.decode([id]) * 2 for id in harmless) + "b"
    ids = tokenizer.encode_chat(chat(typed))
    assert harmless
    assert control(ids) == harmless
    assert typed in tokenizer.decode(ids, skip_special=True)


def test_parts_of_a_message_cannot_add_up_to_a_control_token(with_template):
    tokenizer = with_template(
        "{% for part in messages[0].notes %}{{ part.text | trim }}{% endfor %}"
    )
    notes = [{"text": "<end_of \n"}, {"text": "_turn>"}]
    ids = tokenizer.encode_chat([{"role": "user", "content": "", "notes": notes}])
    assert tokenizer.decode(ids, skip_special=True) == "<end_of_turn>"


def test_the_tags_and_functions_of_transformers_work(with_template):
    template = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%%') }}"
    )
    assert (
        with_template(template).render_chat(chat("<é>", "b"))
        == '{"role": "user", "content": "<é>"}%'
    )


def test_a_bad_template_spoils_only_chat(tmp_path, caplog):
    tokenizer = Folder(tmp_path, "llama").settings(chat_template="{% nonsense %}").ours()
    assert "chat template failed" in caplog.text
    assert tokenizer.decode(tokenizer.encode("Hello"), skip_special=True) == "Hello"
    with pytest.raises(Error, match="unknown tag 'nonsense'"):
        tokenizer.encode_chat(TALK)


def test_a_template_may_refuse_messages(tmp_path):
    with pytest.raises(Error, match="refuses these messages: This model takes no system message"):
        Folder(tmp_path, "gemma").ours().encode_chat([{"role": "system", "content": "Hi"}])


def test_a_base_model_says_that_it_has_no_template(tmp_path):
    tokenizer = Folder(tmp_path, "gpt2").ours()
    assert not tokenizer.has_chat_template
    with pytest.raises(Error, match="has no chat template"):
        tokenizer.encode_chat(TALK)


@pytest.mark.parametrize(
    "messages", [[], "Hi", ["Hi"], [{"content": "Hi"}], chat(object()), chat("\ud800")]
)
def test_what_is_no_chat_gives_an_error(messages, with_template):
    with pytest.raises(Error):
        with_template(CHATML).encode_chat(messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "writes more than"),
        ("{{ 'x' | center(2000000000) | length }}", "needs more than 384 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "runs for more than 2 s",
        ),
    ],
)
def test_a_template_is_confined_and_the_next_one_works(template, cause, with_template):
    if "MiB" in cause and sys.platform != "linux":
        pytest.skip("only Linux enforces the limit on memory")
    with pytest.raises(Error, match=f"test.gguf: its chat template failed .*{cause}"):
        with_template(template).render_chat(TALK)
    assert with_template("{{ messages | length }}").render_chat(TALK) == "3"


def test_threads_get_their_own_prompts(with_template):
    tokenizer = with_template("{{ messages[0].content }}")
    texts = [str(n) * 1000 * n for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.render_chat(chat(text)), texts)) == texts


def test_loading_and_encoding_touch_no_template_and_no_heavy_library(tmp_path):
    code = (
        "import sys; from ggufsmith.container.reader import read_gguf;"
        "from ggufsmith.text import template, tokenizer;"
        "from ggufsmith.checkpoint.tokenizer import check, vocabulary;"
        "tokenizer.Tokenizer(read_gguf(sys.argv[1])).encode('a');"
        "print(template._worker.stop(), {'jinja2', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert peers.run(sys.executable, "-c", code, Folder(tmp_path, "llama").gguf()) == "None set()\n"


def test_variables_reach_qwen3s_template_as_in_transformers(tmp_path):
    template = (peers.source() / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text()
    folder = Folder(tmp_path, peers.SMOLLM2).settings(chat_template=template)
    ours, chat = folder.ours(), [{"role": "user", "content": "Hi"}]
    wanted = folder.reference().apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert ours.render_chat(chat, variables={"enable_thinking": False}) == wanted
    assert ours.decode(ours.encode_chat(chat, variables={"enable_thinking": False})) == wanted
    assert ours.render_chat(chat) != wanted


def test_a_control_token_in_a_variable_stays_text(tmp_path):
    ours = (
        Folder(tmp_path, "llama").settings(chat_template="{{ note }}{{ messages | length }}").ours()
    )
    variables = {"note": "</s>", "messages": []}
    ids = ours.encode_chat([{"role": "user", "content": "Hi"}], variables=variables)
    assert (ours.decode(ids), ours.eos_id in ids) == ("</s>1", False)
