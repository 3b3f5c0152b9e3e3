"""their_converter.py SOURCE FOLDER...: llama.cpp's converter on each, to FOLDER/theirs.gguf.

A folder with an adapter goes to its converter of adapters, and that makes FOLDER/theirs.gguf too.

One process serves them all. The converter knows a tokenizer by a hash, which the tiny ones lack,
and wants GPT-NeoX's `rotary_pct`, which transformers 5 takes out of a config.
"""

import json
import runpy
import sys
from pathlib import Path

source, *folders = sys.argv[1:]
sys.path.insert(0, source)
main = runpy.run_path(f"{source}/convert_hf_to_gguf.py")["main"]
base = sys.modules["conversion.base"]
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
load = base.ModelBase.load_hparams


def with_rotary_pct(folder, is_mistral_format):
    saved = json.loads((folder / "config.json").read_text())
    return load(folder, is_mistral_format) | {
        key: saved[key] for key in saved.keys() & {"rotary_pct"}
    }


base.ModelBase.load_hparams = staticmethod(with_rotary_pct)
for folder in folders:
    sys.argv[1:] = folder, "--outtype", "f32", "--outfile", f"{folder}/theirs.gguf"
    if Path(folder, "adapter_config.json").exists():
        settings = json.loads(Path(folder, "adapter_config.json").read_text())
        sys.argv += "--base", settings["base_model_name_or_path"]
        runpy.run_path(f"{source}/convert_lora_to_gguf.py", run_name="__main__")
    else:
        main()
