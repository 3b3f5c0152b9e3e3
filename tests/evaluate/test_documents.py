import json

import numpy as np
import pytest

from ggufsmith.evaluate.documents import read_documents
from support.command import attempt, refusal, succeed
from support.measures import log_softmax
from support.tiny import FIXTURES, tiny

WORDS = (FIXTURES / "prose.txt").read_text().split()


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["llama", "gemma2", "deci", "gptj"])
def test_each_document_is_within_a_sliver_of_transformers(name, tmp_path):
    import transformers

    rows = [
        {
            "task_id": f"Task/{i}",
            "prompt": " ".join(WORDS[5 * i : 5 * i + 6 + i % 7]),
            "canonical_solution": f"\n    return {i}\n",
        }
        for i in range(20)
    ]
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tiny(name).folder), []
    for row in rows:
        ids = tokenizer.encode(row["prompt"] + row["canonical_solution"])
        logprobs = log_softmax(tiny(name).logits(ids))[np.arange(len(ids) - 1), ids[1:]]
        expected.append(np.exp(-logprobs.mean()))
    path = json_lines(tmp_path / "tasks.jsonl", rows)
    report = json.loads(succeed("perplexity", tiny(name).gguf(), "--text", path, "--json"))
    assert [document["name"] for document in report["documents"]] == [r["task_id"] for r in rows]
    assert report["perplexity"] == pytest.approx(np.mean(expected), rel=0.00017)
    figures = [document["perplexity"] for document in report["documents"]]
    assert figures == pytest.approx(expected, rel=0.001)


def test_documents_that_are_too_short_or_too_long_are_named(tmp_path):
    rows = [{"text": ""}, {"id": "long\x1b", "text": "word " * 300}, "one\u2028line"]
    path = json_lines(tmp_path / "mixed.jsonl", rows)
    outcome = attempt("perplexity", tiny().gguf(), "--text", path)
    assert "too short to score: line 1" in outcome.err
    assert "first 256 tokens of long" in outcome.err
    names = [line.split("  ")[0] for line in outcome.out.splitlines()]
    assert names == ["long\\x1b", "line 5", "mean", "pooled"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a"}\n{', "line 2 is not JSON"),
        ('{"body": "a"}', "line 1 has no"),
        ("", "no doc"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.jsonl").write_text(content)
    assert cause in refusal("perplexity", tiny().gguf(), "--text", tmp_path / "bad.jsonl")


def test_an_answer_is_never_dropped_in_silence(tmp_path, caplog):
    path = tmp_path / "pairs.jsonl"
    path.write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "c", "reply": "d"}')
    assert [text for _, text in read_documents(path)] == ["ab", "c"]
    assert "1 prompts have no" in caplog.text
