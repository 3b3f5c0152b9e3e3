"""Which file a MODEL's name means, in repos and folders laid out as publishers have them."""

from pathlib import Path

import pytest

from ggufsmith.checkpoint.gguf_choice import is_checkpoint, no_such_model, tagged_model
from ggufsmith.checkpoint.gguf_files import find_gguf
from ggufsmith.checkpoint.model_names import model_name
from ggufsmith.checkpoint.tokenizer.pieces import VOCABULARY_FILES
from ggufsmith.checkpoint.tokenizer.word_pieces import WORD_LIST
from ggufsmith.errors import Error


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("o/r", ("o/r", "", "", None)),
        ("o/r:latest", ("o/r", "", "", None)),
        ("o/r:UD-Q4_K_XL", ("o/r", "UD-Q4_K_XL", "", None)),
        ("hf.co/o/r:q8_0", ("o/r", "q8_0", "", None)),
        ("https://huggingface.co/o/r.gguf", ("o/r.gguf", "", "", None)),
        ("o/r/Q8_0/m.gguf", ("o/r", "", "Q8_0/m.gguf", None)),
        ("https://huggingface.co/o/r/blob/v2/m%2B.gguf", ("o/r", "", "m+.gguf", "v2")),
        (
            "hf.co/o/r/resolve/refs%2Fpr%2F1/m.gguf?download=true",
            ("o/r", "", "m.gguf", "refs/pr/1"),
        ),
        ("out/m.gguf", None),
        ("./o/r/m.gguf", None),
        ("/o/r:Q8_0", None),
        (Path("o/r/m.gguf"), None),
        (Path("o/r:Q8_0"), None),
    ],
)
def test_spellings(spelling, meaning):
    name = model_name(spelling)
    assert (name and name[1:]) == meaning


PUBLISHED = [
    "imatrix_unsloth.gguf",
    "m.imatrix.gguf",
    "mmproj-m-f16.gguf",
    "m.mmproj-Q8_0.gguf",
    "mtp-m-Q4_K_M.gguf",
    "._m-Q4_K_M.gguf",
    "../m-Q4_1.gguf",
    "m-BF16.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_M_L.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-Q6_K_L.gguf",
    "m-Q4_0_4_4.gguf",
    "m-f16-Q5_1.gguf",
    "m.i1-IQ4_XS.gguf",
    "m_iq3_m-imatrix.gguf",
    "m-fp32.gguf",
    "m-mxfp4.gguf",
    "m-q5_k_m-00001-of-00002.gguf",
    "m-q5_k_m-00002-of-00002.gguf",
    "m-q5_k_m.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("Q4_K_M_L", "m-Q4_K_M_L.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q5_K", "m-q5_k_m.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("IQ3_M", "m_iq3_m-imatrix.gguf"),
        ("i1-IQ4_XS", "m.i1-IQ4_XS.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("F32", "m-fp32.gguf"),
        ("MXFP4_MOE", "m-mxfp4.gguf"),
        *(
            (absent, None)
            for absent in ("F16", "Q6_K", "Q4_0", "Q4_1", "UD-Q5_1", "imatrix_unsloth")
        ),
    ],
)
def test_a_type_is_matched_whole_and_never_a_companion_file(tag, file):
    assert tagged_model(PUBLISHED, tag, "o/r") == file


def test_two_models_of_one_type_are_listed_by_file():
    names = ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "a-Q8_0.gguf"]
    with pytest.raises(Error, match=r"a-Q4_K_M\.gguf, b-Q4_K_M\.gguf"):
        tagged_model(names, "", "o/r")
    assert str(no_such_model(names, "F16", "o/r")).endswith("/a-Q4_K_M.gguf, :Q8_0, /b-Q4_K_M.gguf")


def test_what_is_here_wins_over_a_repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("o/r")).mkdir(parents=True)
    (folder / "m-Q8_0.gguf").touch()
    (folder / "mmproj-F16.gguf").touch()
    assert find_gguf("o/r") == find_gguf("o/r:Q8_0") == folder / "m-Q8_0.gguf"
    assert find_gguf("o/r/typo.gguf") == folder / "typo.gguf"
    (folder / "F16").mkdir()
    (folder / "F16" / "m.gguf").touch()
    with pytest.raises(Error, match=r"several models, and none is Q4_K_M; .* :F16, :Q8_0$"):
        find_gguf(folder)
    Path("o/r:F16").touch()
    assert find_gguf("o/r:F16") == Path("o/r:F16")
    (folder / "config.json").touch()
    (folder / "model.safetensors").touch()
    assert find_gguf(folder) is None


@pytest.mark.parametrize("vocabulary", [*VOCABULARY_FILES, WORD_LIST])
def test_any_vocabulary_makes_a_checkpoint_where_no_weights_are_wanted(vocabulary):
    names = ["config.json", vocabulary, "m-Q8_0.gguf"]
    assert is_checkpoint(names, weights=False)
    assert not is_checkpoint(names, weights=True)
