"""Each library of the base install at its work, with no torch and no network.

`scripts/check-lowest base` runs this on the lowest versions, some of which transformers shuts out.
"""

import io
import json
import shutil
import struct
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import typer.main
import yaml

import ggufsmith
from ggufsmith.cli import app
from ggufsmith.convert import convert
from support.batches import job_file
from support.command import attempt, refusal, succeed
from support.measures import mean_kl
from support.streamed import REPO, assert_as_downloaded
from support.tiny import FIXTURES, IDS, PROSE, fixture
from support.writable_hub import writable_hub

TOKENIZER = FIXTURES / "tokenizers" / "llama"
TEMPLATE = "{% for m in messages %}[{{ m.role | upper }}]{{ m.content | tojson }}{% endfor %}"
MATRICES = {"self_attn.q": (64, 64), "self_attn.k": (32, 64), "self_attn.v": (32, 64)}
MATRICES |= {"self_attn.o": (64, 64), "mlp.gate": (96, 64), "mlp.up": (96, 64)}
MATRICES |= {"mlp.down": (64, 96)}


@pytest.fixture(scope="module")
def weights():
    shapes = {"model.embed_tokens": (512, 64), "lm_head": (512, 64), "model.norm": (64,)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.{name}_proj": shape for name, shape in MATRICES.items()}
        shapes |= {f"{layer}.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    drawn = {name: rng.normal(len(shape) == 1, 0.15, shape) for name, shape in shapes.items()}
    return {f"{name}.weight": values.astype("<f4") for name, values in drawn.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights):
    folder = shutil.copytree(TOKENIZER, tmp_path_factory.mktemp("base") / "llama")
    header, data = {}, b""
    for name, values in weights.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(fixture("llama")["config"]))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="module")
def file(folder):
    succeed("convert", folder, "-t", "F32", "-o", path := folder.with_name("llama.gguf"))
    return path


@pytest.fixture
def hub(tmp_path, folder):
    with writable_hub(tmp_path / "home") as hub:
        hub.add(REPO, folder)
        yield hub


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_each_command_has_help_and_knows_a_wrong_option(command):
    assert succeed(command, "--help").startswith(f"Usage: ggufsmith {command} ")
    wrong = attempt(command, "--no-such-option")
    assert (wrong.status, "--no-such-option" in wrong.err) == (2, True)


def test_a_missing_argument_is_named():
    missing = attempt("convert")
    assert (missing.status, "Missing argument" in missing.err) == (2, True)


def test_the_weights_and_the_card_arrive(file, weights):
    reader = gguf.GGUFReader(file)
    (head,) = (tensor.data for tensor in reader.tensors if tensor.name == "output.weight")
    assert np.array_equal(head, weights["lm_head.weight"])
    assert reader.fields["general.license"].contents() == "mit"


@pytest.mark.parametrize("removed", ["tokenizer.json", "tokenizer.model"])
def test_either_tokenizer_file_gives_its_librarys_ids(folder, tmp_path, removed):
    (shutil.copytree(folder, tmp_path / "llama") / removed).unlink()
    (path,) = convert(tmp_path / "llama", tmp_path / "llama.gguf")
    text = "The naïve cat sat on 12 mats."
    wanted = tokenizers.Tokenizer.from_file(str(TOKENIZER / "tokenizer.json")).encode(text).ids
    pieces = sentencepiece.SentencePieceProcessor(str(TOKENIZER / "tokenizer.model"))
    with ggufsmith.load(path) as model:
        assert model.tokenizer.encode(text) == wanted == pieces.encode(text, add_bos=True)


def test_the_kernels_agree_with_numpy(file):
    with ggufsmith.load(file, backend="cpu") as cpu, ggufsmith.load(file, backend="numpy") as plain:
        assert mean_kl(plain.logits(IDS), cpu.logits(IDS)) < 1e-4


def test_a_chat_template_is_rendered(file):
    with ggufsmith.load(file) as model:
        rendered = model.tokenizer.render_chat([{"role": "user", "content": "<é>"}])
    assert rendered == '[USER]"<é>"'


def test_a_schema_and_a_grammar_are_kept(file, tmp_path):
    (schema := tmp_path / "a.json").write_text('{"enum": [{"answer": true}]}')
    (grammar := tmp_path / "a.gbnf").write_text('root ::= "ab"{3}')
    assert json.loads(succeed("run", file, "Say", "--json-schema", schema)) == {"answer": True}
    assert succeed("run", file, "Say", "--grammar", grammar).strip() == "ababab"


def test_calibration_shows_its_bars_and_beats_rounding(folder, file, tmp_path, monkeypatch):
    def loss(path):
        report = succeed("perplexity", path, "--text", PROSE, "--base", file, "--json")
        return json.loads(report)["kl"]

    (plain,) = convert(folder, tmp_path / "plain.gguf", type="Q4_0")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal := io.StringIO())
        patch.setenv("TERM", "xterm")
        terminal.isatty = lambda: True
        options = ["-t", "Q4_0", "--calibrate", str(PROSE), "-o", str(tmp_path / "better.gguf")]
        app(["convert", str(folder), *options], standalone_mode=False)
    assert "100%" in terminal.getvalue()
    assert loss(tmp_path / "better.gguf") < loss(plain)


def test_a_repo_is_downloaded_or_streamed(hub, tmp_path):
    assert assert_as_downloaded(hub, tmp_path) >= 1


@pytest.mark.parametrize("options", [[], ["--stream"]])
@pytest.mark.parametrize(
    ("repo", "cause"),
    [("owner/absent", "no such folder, and no such repo"), (REPO, "this repo is gated")],
)
def test_the_hubs_refusals_are_told_apart(hub, tmp_path, repo, cause, options):
    hub.trouble = "gated"
    outcome = attempt("convert", repo, "-o", tmp_path / "a.gguf", *options)
    assert outcome.err.splitlines()[-1].startswith(f"error: {repo}: {cause}")  # after its bars


def test_a_repo_that_may_not_be_written_is_refused_before_any_work(hub, tmp_path):
    hub.repos["me/theirs"] = {".gitattributes": b""}
    hub.read_only.add("me/theirs")
    assert attempt("batch", job_file(tmp_path, REPO, upload="me/theirs")).status == 1
    assert "/api/models/me/theirs/auth-check/write" in hub.requests
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_batch_goes_from_one_repo_to_another(hub, tmp_path):
    hub.lists_sha256 = False  # which leaves the Xet hashes
    succeed("batch", job_file(tmp_path, REPO, upload="me/{name}-GGUF"))
    made = {path.name: path.read_bytes() for path in (tmp_path / "out" / "name").iterdir()}
    assert {"name-Q4_0.gguf", "name-Q8_0.gguf"} < made.keys()
    assert made.items() <= hub.repos["me/name-GGUF"].items()
    assert yaml.safe_load(made["README.md"].split(b"---")[1])["base_model"] == REPO


def test_a_job_files_mistake_gets_one_line(folder, tmp_path):
    assert "typse" in refusal("batch", job_file(tmp_path, folder, typse=["Q8_0"]))
