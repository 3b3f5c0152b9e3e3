"""Trained weights, whose outliers random ones lack, in the architectures that they fit."""

import json
import shutil

from ggufsmith.convert import convert
from support import peers, trained
from support.measures import mean_kl
from support.running import MOST_KL, file_logits
from support.tiny import transformers_logits

TOKENS = 64


def save(folder, repo, config, tensors):
    from safetensors.torch import save_file

    folder.mkdir()
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(peers.checkpoint(repo) / name, folder / name)
    return folder


def linked(folder, repo):
    folder.mkdir()
    for file in peers.checkpoint(repo).iterdir():
        (folder / file.name).symlink_to(file)
    return folder


def check(folder, ids, wanted):
    (path,) = convert(folder, folder / "model.gguf", type="F32")
    assert mean_kl(wanted, file_logits(path, ids, "numpy")) <= MOST_KL
    assert mean_kl(wanted, file_logits(path, ids, "cpu", step=40)) <= MOST_KL
    assert mean_kl(wanted, peers.stock_logits(path, ids)) <= MOST_KL
    shutil.rmtree(folder)


def test_gpt2(tmp_path):
    ids, wanted = (part[:TOKENS] for part in trained.reference(peers.GPT2))
    check(linked(tmp_path / "gpt2", peers.GPT2), ids, wanted)


def test_pythia(tmp_path):
    ids, wanted = (part[:TOKENS] for part in trained.reference(peers.PYTHIA))
    check(linked(tmp_path / "pythia", peers.PYTHIA), ids, wanted)  # whose keys have a huge bias


def test_smollm2_regrouped_as_a_decilm(tmp_path):
    """Repeating a layer's 3 KV heads to make 9 leaves its function as it was."""
    model = trained.model(peers.SMOLLM2)
    kv_heads = [9 if layer % 4 == 1 else 3 for layer in range(30)]
    tensors = {name: x.detach().bfloat16() for name, x in model.named_parameters()}
    for layer, count in enumerate(kv_heads):
        for name in (f"model.layers.{layer}.self_attn.{x}_proj.weight" for x in "kv"):
            heads = tensors[name].unflatten(0, (3, 64))
            tensors[name] = heads.repeat_interleave(count // 3, 0).flatten(0, 1)
    config = json.loads((peers.checkpoint(peers.SMOLLM2) / "config.json").read_text())
    config |= {"architectures": ["DeciLMForCausalLM"], "num_key_value_heads_per_layer": kv_heads}
    ids, wanted = (part[:TOKENS] for part in trained.reference(peers.SMOLLM2))
    check(save(tmp_path / "deci", peers.SMOLLM2, config, tensors), ids, wanted)


def test_gpt2_inside_an_opt(tmp_path):
    """With ReLU it is another model, so the reference is transformers' OPT on the same weights."""
    import torch
    import transformers

    gpt2 = trained.model(peers.GPT2).transformer.state_dict()
    tensors = {
        "embed_tokens.weight": gpt2["wte.weight"],
        "embed_positions.weight": torch.cat([torch.ones(2, 768), gpt2["wpe.weight"]]),
    }
    renamed = {
        "ln_1": "self_attn_layer_norm",
        "attn.c_proj": "self_attn.out_proj",
        "ln_2": "final_layer_norm",
        "mlp.c_fc": "fc1",
        "mlp.c_proj": "fc2",
    }
    for part in ("weight", "bias"):
        tensors[f"final_layer_norm.{part}"] = gpt2[f"ln_f.{part}"]
        for i in range(12):
            for old, new in renamed.items():
                tensors[f"layers.{i}.{new}.{part}"] = gpt2[f"h.{i}.{old}.{part}"].t()
            for x, third in zip("qkv", gpt2[f"h.{i}.attn.c_attn.{part}"].t().chunk(3), strict=True):
                tensors[f"layers.{i}.self_attn.{x}_proj.{part}"] = third.clone()
    # Named as in the larger OPTs, which have no "model." in front and no head.
    tensors = {f"decoder.{name}": x for name, x in tensors.items()}
    config = transformers.OPTConfig(vocab_size=50257, max_position_embeddings=1024).to_dict()
    folder = save(tmp_path / "opt", peers.GPT2, config | {"dtype": "float32"}, tensors)
    opt = transformers.OPTForCausalLM.from_pretrained(folder, attn_implementation="eager")
    ids = trained.reference(peers.GPT2)[0][:TOKENS]
    check(folder, ids, transformers_logits(opt, ids))
