"""transformers' tokenizer for a checkpoint."""

from typing import Any

import transformers

from ggufsmith.checkpoint.folder import Checkpoint
from ggufsmith.evaluate.verify.blame import blaming

_LOCAL_DATA = {"trust_remote_code": False, "local_files_only": True}


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with blaming(checkpoint, "tokenizer"):
        # The config has a say in the class. An adapter's folder lacks it, and DeciLM's is code.
        settings = checkpoint.config.values
        if settings.get("model_type") in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_LOCAL_DATA)
        else:
            config = transformers.PreTrainedConfig(tokenizer_class=settings.get("tokenizer_class"))
        folder = checkpoint.tokenizer_folder
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, **_LOCAL_DATA)
