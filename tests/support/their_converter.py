"""their_converter.py SOURCE FOLDER...: llama.cpp's converter on each, to FOLDER/theirs.gguf.

One process serves them all. The converter knows a tokenizer by a hash, which the tiny ones lack.
"""

import runpy
import sys

source, *folders = sys.argv[1:]
sys.path.insert(0, source)
main = runpy.run_path(f"{source}/convert_hf_to_gguf.py")["main"]
sys.modules["conversion.base"].TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in folders:
    sys.argv[1:] = folder, "--outtype", "f32", "--outfile", f"{folder}/theirs.gguf"
    main()
