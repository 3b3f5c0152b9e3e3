"""The job file."""

import inspect

import pytest

from ggufsmith import Error
from ggufsmith.convert import convert
from ggufsmith.convert.options import ConvertOptions
from ggufsmith.jobs.spec import Job, read_batch
from support.command import refusal

TEXT = """\
output = "gguf"
types = ["q4_k_m", "Q8_0"]
imatrix = "all.imatrix"

[[model]]
source = "org/first"

[[model]]
source = "second"  # a folder
size = "4.5GB"
calibrate = "self"
[model.tensor_types]
"blk.0.*" = "q8_0"
"""


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "second").mkdir(exist_ok=True)
    (tmp_path / "jobs.toml").write_bytes(text.encode(encoding))
    return tmp_path / "jobs.toml"


def test_a_model_overrides_the_top_and_paths_start_from_the_file(tmp_path):
    first, second = read_batch(written(tmp_path, TEXT)).jobs
    assert (first.source, first.folder) == ("org/first", tmp_path / "gguf" / "first")
    assert (first.labels, first.imatrix) == (["Q4_K_M", "Q8_0"], str(tmp_path / "all.imatrix"))
    assert (second.source, second.labels) == (str(tmp_path / "second"), ["4.5GB"])
    assert (second.imatrix, second.calibrate) == ("", "self")
    assert second.tensor_types == {"blk.0.*": "Q8_0"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(tmp_path, encoding):
    plain = read_batch(written(tmp_path, TEXT))
    assert read_batch(written(tmp_path, TEXT.replace("\n", "\r\n"), encoding)) == plain


def test_it_takes_every_setting_of_convert():
    settings = {*inspect.signature(convert).parameters, *ConvertOptions.__annotations__}
    not_settings = {"options", "progress", "on_plan", "dry_run", "allow_requantize"}
    not_settings.add("adapter_only")  # a job makes whole models
    assert settings - not_settings - set(Job.model_fields) == {"type"}  # which is `types` here


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("types =", "tpyes =", "line 2: there is no key 'tpyes'; did you mean types?"),
        ("calibrate =", "calibrat =", "line 11, model 2: there is no key 'calibrat'; did you mean"),
        ("[[model]]", "[[models]]", "line 5: there is no key 'models'; did you mean model?"),
        ('size = "4.5GB"', "workers = 2", "line 10, model 2: workers does not belong here"),
        ('"Q8_0"]', '"Q9_0"]', "line 2: there is no type 'Q9_0'"),
        ('"4.5GB"', '"big"', "line 10, model 2: size big: expected a size"),
        ('output = "gguf"', "threads = 0", "line 1: threads: input should be greater"),
        ('output = "gguf"', 'memory = "lots"', "line 1: memory lots: expected a size"),
        ('output = "gguf"', "context = 512", "line 1: context means nothing without fit"),
        ('size = "4.5GB"', 'fit = "8"\ncache_type = "q4"', "line 11, model 2: "),
        ('size = "4.5GB"', 'fit = "much"', "line 10, model 2: fit much: expected a size"),
        ('source = "org/first"', "", 'model 1: it has no source; add source = "..."'),
        ('"org/first"', '"org/Second"', "model 2 is called second, as an earlier one is"),
        ('size = "4.5GB"', 'name = "../up"', "'../up' cannot name a model's folder"),
        ('"org/first"', r'"C:\Users\me"', "in 'single quotes'"),
        (TEXT, 'types = ["Q8_0"]', "it names no model"),
        (TEXT, '[model]\nsource = "a/b"', "a table that starts with [[model]]"),
    ],
)
def test_a_fault_gets_its_place_and_a_way_out(tmp_path, old, new, message):
    path = written(tmp_path, TEXT.replace(old, new))
    line = refusal("batch", path)
    assert str(path) in line
    assert message in line
    assert not (tmp_path / "gguf").exists()


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000], ids=["decimal", "hexadecimal"])
def test_an_integer_of_thousands_of_digits(tmp_path, number):
    (path := tmp_path / "jobs.toml").write_text(f'size = {number}\n[[model]]\nsource = "a/b"')
    with pytest.raises(Error, match="not valid TOML"):
        read_batch(path)
