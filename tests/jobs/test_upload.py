"""Uploads, to a stand-in Hub on loopback."""

import hashlib
import io
import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from ggufsmith import Error
from ggufsmith.convert import convert
from ggufsmith.jobs import work
from ggufsmith.jobs.hub_repo import ListedFile
from ggufsmith.jobs.state import HashedFile
from support.batches import Here, job_file, run_here
from support.command import attempt, refusal, succeed
from support.tiny import FIXTURES, PROSE, tiny
from support.writable_hub import TOKEN, writable_hub

REPO, Q4, Q8 = "me/llama-GGUF", "llama-Q4_0.gguf", "llama-Q8_0.gguf"
PAGES = {"README.md", "manifest.json", "Modelfile"}


@pytest.fixture
def hub(tmp_path):
    with writable_hub(tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out" / "llama"


@pytest.fixture
def run(tmp_path, llama, hub):
    def run(engine=None, **settings):
        path = job_file(tmp_path, llama, **{"upload": "me/{name}-GGUF"} | settings)
        return run_here(path, engine)["llama"]

    return run


def held(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def there(hub, repo=REPO):
    return {name: data for name, data in hub.repos[repo].items() if name != ".gitattributes"}


def put(hub, **files):
    hub.repos.setdefault(REPO, {".gitattributes": b""}).update(files)


def at(kind, action, numbers=range(1, 1000)):
    """A hook for those requests of this kind that have these numbers."""
    counts = Counter()

    def hook(asked):
        counts[asked] += 1
        return action() if asked == kind and counts[asked] in numbers else None

    return hook


@pytest.mark.parametrize("lists_sha256", [True, False])
def test_the_repo_follows_the_folder_and_only_changes_are_sent(run, hub, folder, lists_sha256):
    hub.lists_sha256 = lists_sha256
    assert set(run().outcome.uploaded) == {Q4, Q8, *PAGES}
    assert (there(hub), hub.private) == (held(folder), set())
    before = list(hub.writes)
    assert (run(engine := Here()).status, engine.started, hub.writes) == ("up to date", [], before)
    (folder / "README.md").write_text("My words", "utf-16")
    assert "README.md: is not UTF-8" in run().outcome.error
    (folder / "README.md").write_text("My words")
    assert run().outcome.uploaded == ["README.md"]
    put(hub, LICENSE=b"theirs")
    run(evaluation_text=PROSE, split_max_size="100kB")
    assert {Q8, "quality.svg"} & there(hub).keys() == {"quality.svg"}
    run()
    assert there(hub) == held(folder) | {"LICENSE": b"theirs"}
    assert not any(TOKEN.encode() in f.read_bytes() for f in folder.parent.rglob("*.json"))


def test_a_finished_folder_is_uploaded_without_being_made_again(run, hub, folder):
    run(upload="")
    shutil.copy(folder / Q4, folder / "mine.gguf")
    outcome = run().outcome
    assert (outcome.written, set(outcome.uploaded)) == ([], {Q4, Q8, *PAGES})
    assert f"llama-server -hf {REPO}:Q4_0".encode() in there(hub)["README.md"]


@pytest.mark.parametrize(
    ("when", "kind", "first"),
    [("before", "store", 2), ("before", "commit", 1), ("after", "commit", 2), ("after", "tree", 7)],
)
def test_it_goes_on_where_it_stopped(run, hub, folder, when, kind, first):
    setattr(hub, when, at(kind, lambda: 503, range(first, 1000)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ggufsmith.jobs.runner.RETRY_SECONDS", ())
        assert "goes on where it stopped" in run(drop_outputs=True).outcome.error
    setattr(hub, when, lambda kind: None)
    whole = held(folder)
    outcome = run(drop_outputs=True).outcome
    assert (outcome.error, outcome.written, outcome.warnings) == (None, [], [])
    assert (there(hub), held(folder).keys()) == (whole, PAGES)
    assert Counter(kind for kind, _ in hub.writes) == {"create": 1, "store": 2, "commit": 3}


def scoped(name, *permissions):
    scopes = [{"entity": {"type": "user", "name": name}, "permissions": permissions}]
    return {"auth": {"accessToken": {"role": "fineGrained", "fineGrained": {"scoped": scopes}}}}


@pytest.mark.parametrize(
    ("owner", "account", "message"),
    [
        ("me", {"auth": {"accessToken": {"role": "read"}}}, "may only read"),
        ("me", scoped("me", "repo.content.read"), "may not create repos of me"),
        ("team", scoped("me", "repo.write"), "may not create repos of team"),
        ("team", {}, "logged in as me, who may not"),
        ("team", {"orgs": [{"name": "team", "roleInOrg": "read"}]}, "who may not create"),
        ("Team", {"orgs": [{"name": "team", "roleInOrg": "contributor"}]}, None),
        ("me", scoped("me", "repo.write"), None),
    ],
)
def test_a_dry_run_checks_the_right_and_creates_nothing(
    tmp_path, llama, hub, owner, account, message
):
    hub.account |= account
    twin = {"source": llama, "name": "twin"}
    path = job_file(tmp_path, llama, twin, upload=owner + "/{name}", private=True)
    status, out, _ = attempt("batch", path, "--dry-run")
    assert (status, hub.requests.count("/api/whoami-v2")) == (bool(message), 1)
    assert (message or f"{owner}/twin, private: 2") in out
    assert (hub.writes, (tmp_path / "out").exists()) == ([], False)


def test_without_the_right_no_work_is_done(run, hub, folder, monkeypatch):
    hub.read_only.add(REPO)
    assert "refuses the upload (in its own words)" in run().outcome.error  # to create it
    put(hub)
    assert "refuses the upload" in run(engine := Here()).outcome.error
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    assert "does not accept your token" in run(engine).outcome.error
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a Hugging Face token; log in" in run(engine).outcome.error
    assert (engine.started, hub.writes, folder.exists()) == ([], [], False)


def test_an_hf_xet_that_cannot_hash_is_named(monkeypatch):
    monkeypatch.delattr("hf_xet.hash_files")
    with pytest.raises(Error, match=r"pip install 'hf-xet>=1\.3'"):
        ListedFile(PROSE.stat().st_size, "xet", "").is_that_of(PROSE, "")


def test_nothing_private_becomes_public(run, hub):
    run(private=True)
    assert run(types="F16").status == "done"
    assert hub.private == {REPO}
    del hub.repos[REPO]
    hub.private.clear()
    assert (run().status, hub.private) == ("done", {REPO})
    hub.after = at("store", hub.private.clear)
    for _ in range(2):  # during an upload, and before one
        assert "is a public repo" in run(private=True, types="Q5_0").outcome.error
    assert "llama-Q5_0.gguf" not in there(hub)


def test_a_card_that_was_written_or_edited_there_stays(run, hub, folder):
    put(hub, **{"README.md": b"theirs"})
    assert "its README.md was written or edited there" in run(force=True).outcome.warnings[-1]
    assert there(hub) == held(folder) | {"README.md": b"theirs"}
    assert run().status == "up to date"
    del hub.repos[REPO]["README.md"]
    assert run().outcome.uploaded == ["README.md"]
    hub.before = at("commit", lambda: put(hub, **{"README.md": b"at the last moment"}), [2])
    result = run(types="F16")
    assert (result.status, result.tries) == ("done", 2)
    assert there(hub)["README.md"] == b"at the last moment"
    assert there(hub)["manifest.json"] == held(folder)["manifest.json"]


def test_someone_elses_file_is_never_replaced(run, hub, folder):
    put(hub, **{Q8: b"theirs"})
    assert f"already has {Q8}, which this batch did not" in run(force=True).outcome.error
    assert not folder.exists()
    del hub.repos[REPO][Q8]
    hub.after = at("store", lambda: put(hub, **{Q8: b"meanwhile"}), [2])
    assert "already has" in run(drop_outputs=True).outcome.error
    assert (there(hub)[Q8], (folder / Q8).exists()) == (b"meanwhile", True)
    del hub.repos[REPO][Q8]
    run(drop_outputs=True)
    put(hub, **{Q8: (edited := there(hub)[Q8][::-1])})
    assert "already has" in run(engine := Here(), drop_outputs=True).outcome.error
    assert (engine.started, there(hub)[Q8]) == ([], edited)
    run(drop_outputs=True, split_max_size="100kB", types="Q8_0")
    assert there(hub)[Q8] == edited


def test_a_lost_state_costs_work_and_no_upload(run, hub, folder):
    run(drop_outputs=True)
    before = list(hub.writes)
    shutil.rmtree(folder.parent)
    assert (run(drop_outputs=True).outcome.written, hub.writes) == (["Q4_0", "Q8_0"], before)
    assert "README.md" in run(types="F16").outcome.uploaded


@pytest.mark.parametrize("moment", ["create", "store", "unseen"])
def test_a_damaged_file_is_not_uploaded(run, hub, folder, monkeypatch, moment):
    def damage(*arguments):
        (folder / Q4).write_bytes(b"!" + clean[1:])

    run(upload="")
    clean = held(folder)[Q4]
    with monkeypatch.context() as patch:
        if moment == "unseen":  # as a disk does it, with the same times
            patch.setattr(HashedFile, "intact", lambda *arguments: True)
            patch.setattr(work, "publish", damage)
        else:
            hub.after = at(moment, damage, [1])
        error = run().outcome.error
    assert error is None if moment == "create" else "not the file that the batch wrote" in error
    assert there(hub).get(Q4, clean) == clean
    assert (run().outcome.error, there(hub)[Q4]) == (None, clean)
    assert all(data.startswith(b"GGUF") for data in hub.stored.values())


def test_a_file_that_failed_its_evaluation_is_not_uploaded(run, hub, monkeypatch):
    def score(source, *arguments):
        raise Error("its logits are not finite", file=source)

    with monkeypatch.context() as patch:
        patch.setattr(work, "score", score)
        assert "not finite" in run(evaluation_text=PROSE).outcome.error
    assert f"{Q4}: is not uploaded, since it failed its evaluation" in run().outcome.error
    assert (hub.stored, there(hub)) == ({}, {})
    assert run(evaluation_text=PROSE).status == "done"


def test_what_the_hub_does_not_list_is_not_dropped(run, hub, folder):
    hub.ignored.add(Q8)
    assert f"does not list {Q8} as uploaded" in run(drop_outputs=True).outcome.error
    assert (folder / Q8).exists()


@pytest.mark.parametrize("lists_sha256", [True, False])
def test_dropped_outputs_are_neither_made_again_nor_lost(run, hub, folder, lists_sha256):
    def made(**settings):
        outcome = run(drop_outputs=True, **settings).outcome
        assert (outcome.error, list(folder.glob("*.gguf"))) == (None, [])
        assert held(folder).items() <= there(hub).items()
        return outcome.written

    hub.lists_sha256 = lists_sha256
    run(types="Q4_0,Q8_0,F16", output="kept", upload="me/kept")
    assert made() == ["Q4_0", "Q8_0"]
    assert (run(engine := Here(), drop_outputs=True).status, engine.started) == ("up to date", [])
    assert made(types="Q8_0") == []
    assert (Q4 in there(hub), Q4.encode() in there(hub)["README.md"]) == (True, False)
    assert made(types="Q4_0,Q8_0,F16") == ["F16"]
    kept = there(hub, "me/kept")
    assert there(hub) == {n: data.replace(b"me/kept", REPO.encode()) for n, data in kept.items()}
    del hub.repos[REPO][Q4]
    assert made() == ["Q4_0"]
    assert made(evaluation_text=PROSE) == ["Q4_0", "Q8_0"]  # which it must run
    assert run().outcome.written == ["Q4_0", "Q8_0"]
    assert Counter(kind for kind, _ in hub.writes)["store"] == 3


def test_the_disk_holds_one_models_outputs_at_a_time(tmp_path, llama, hub):
    def folders_or_trouble():
        holding.append({path.parent.name for path in tmp_path.glob("out/*/*.gguf")})
        return 502 if len(holding) == 1 else None

    models, holding = [{"source": llama, "name": name} for name in "abc"], []
    settings = {"upload": "me/{name}", "types": "Q8_0", "drop_outputs": True}
    path = job_file(tmp_path, *models, **settings)
    forecast = json.loads(succeed("batch", path, "--dry-run", "--json"))
    one = forecast["outputs"][0]["size"]
    assert forecast["peak_disk_bytes"] == one
    hub.before = at("commit", folders_or_trouble)
    results = run_here(job_file(tmp_path, *models, disk=one, **settings))
    assert [(r.status, r.tries) for r in results.values()] == [("done", 2), *[("done", 1)] * 2]
    assert holding == [{name} for name in "aaabbcc"]
    (file,) = results["c"].outcome.outputs[0].files
    assert file.sha256 == hashlib.sha256(hub.repos["me/c"][file.name]).hexdigest()


def test_another_models_source_is_not_dropped(tmp_path, llama, run, folder):
    run(types="F16")
    second = {"source": folder / "llama-F16.gguf", "name": "second", "upload": ""}
    settings = {"upload": "me/{name}-GGUF", "types": "F16", "drop_outputs": True}
    results = run_here(job_file(tmp_path, llama, second, **settings))
    assert "this is an input" in results["llama"].outcome.error
    assert results["second"].status == "done"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"upload": "{name}-GGUF"}, "line 2: upload: 'a-GGUF' cannot name a repo"),
        ({"upload": "me/{model}"}, "'me/{model}' cannot name a repo"),
        ({"upload": "me/all"}, "model 2 is uploaded to me/all, as an earlier one is"),
        ({"upload": "Org/{name}"}, "Org/a is the model's source"),
        ({"drop_outputs": True}, "drop_outputs means nothing without upload"),
    ],
)
def test_faults_in_the_job_file(tmp_path, hub, settings, message):
    assert message in refusal("batch", job_file(tmp_path, "org/a", "org/b", **settings))
    assert hub.requests == []


def test_the_job_in_the_docs_goes_from_two_repos_to_two_uploaded_folders(
    tmp_path, hub, monkeypatch
):
    """As it is written, with workers of its own. Then as a downloader, with the card's command."""
    page = (FIXTURES.parent / "docs" / "uploading.md").read_text().replace("OWNER", "me")
    models = {"SmolLM2-135M-Instruct": tiny("qwen2"), "gpt2": tiny("gpt2")}
    for repo, model in zip(re.findall(r'source = "(.*)"', page), models.values(), strict=True):
        hub.add(repo, model.folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    Path("publish.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    shutil.copy(PROSE, "text.txt")
    dry_run, real_run = (line.split() for line in re.findall(r"^\$ ggufsmith (.*)", page, re.M))
    assert ("to upload" in succeed(*dry_run), hub.writes) == (True, [])
    assert "me/gpt2-GGUF: 6 files uploaded" in succeed(*real_run)
    assert (list(tmp_path.rglob("*.gguf")), list(tmp_path.rglob("*.safetensors"))) == ([], [])
    writes = list(hub.writes)
    assert (succeed(*real_run).count("up to date"), hub.writes) == (2, writes)
    assert hub.private == {f"me/{name}-GGUF" for name in models}
    for name, source in zip(models, list(hub.repos), strict=False):
        files = convert(source, tmp_path / name, type="Q4_K_M,Q8_0")
        pages = held(tmp_path / "out" / name)
        assert pages.keys() == {"quality.svg", *PAGES}
        assert there(hub, f"me/{name}-GGUF") == pages | {f.name: f.read_bytes() for f in files}
        card = ModelCard(pages["README.md"].decode())
        assert (card.data.base_model, card.data.base_model_relation) == (source, "quantized")
        (command,) = re.findall(r"^ggufsmith (.*)", card.text, re.M)
        succeed(*shlex.split(command), "-n", 2)
        assert files[0].name in hub.downloads
