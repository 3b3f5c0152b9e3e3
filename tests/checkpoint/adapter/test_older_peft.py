"""What PEFT 0.18 saved means what it meant then. `scripts/check-lowest` has the real one."""

import pytest
from safetensors.torch import load_file, save_file

from ggufsmith.convert import convert
from ggufsmith.evaluate.verify import verify
from support.adapters import distance, edit, logits_with, trained
from support.measures import mean_kl
from support.releases import since
from support.running import MOST_KL
from support.tiny import IDS, tiny, transformers_logits

pytestmark = [
    since("peft", "0.19", "is what these tests imitate"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def assert_as_trained(base, folder, model):
    (path,) = convert(base.folder, folder / "merged.gguf", lora=folder)
    assert distance(model, path) <= MOST_KL
    assert mean_kl(transformers_logits(model, IDS), logits_with(base.gguf(), folder)) <= MOST_KL
    report = verify(path, base.folder, lora=folder, context=16)
    assert report.passed and "otherwise than the PEFT that saved it" in report.reference


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=str,
)
def test_ensure_weight_tying_did_nothing_for_these(tmp_path, settings):
    base = tiny(tie_word_embeddings=True)
    model = trained(base, tmp_path, **settings)
    edit(tmp_path / "adapter_config.json", ensure_weight_tying=True, peft_version="0.18.1")
    assert_as_trained(base, tmp_path, model)


@pytest.mark.parametrize("width", [96, 64], ids=["oblong", "square"])
def test_a_stacks_factors_were_those_of_its_transpose(tmp_path, width):
    base, stacks = tiny("mixtral", intermediate_size=width), ["experts.down_proj"]
    model = trained(base, tmp_path, step=0.04, target_modules=[], target_parameters=stacks)
    count, saved = base.config["num_local_experts"], tmp_path / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(saved).items()}
    for a, b in [(name, name.replace("_A", "_B")) for name in tensors if "lora_A" in name]:
        down, up = tensors[a].unflatten(0, (count, -1)), tensors[b].unflatten(1, (-1, count))
        tensors[a] = up.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[b] = down.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, saved)
    edit(tmp_path / "adapter_config.json", peft_version="0.18.0")
    assert_as_trained(base, tmp_path, model)
