"""An adapter's products in ggml's graph, against PEFT."""

import numpy as np
import pytest

import ggufsmith
from support.measures import mean_kl
from support.running import MOST_KL
from support.tiny import IDS, RECORDS, tiny, transformers_logits

CASES = {
    "llama": {"target_modules": ["embed_tokens", "q_proj", "down_proj", "lm_head"], "r": 3},
    "gpt-oss": {
        "target_modules": ["v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The base's file, the adapter's folder, and PEFT's logits."""
    if RECORDS:
        pytest.skip("needs PEFT, which the bundle lacks")
    from support.adapters import trained

    base, folder = tiny(request.param), tmp_path_factory.mktemp("adapter")
    model = trained(base, folder, step=0.04, **CASES[request.param])
    wanted = transformers_logits(model, IDS)
    assert mean_kl(wanted, base.logits()) > 100 * MOST_KL
    return base.gguf(), folder, wanted


def test_a_prompt_and_single_tokens_are_as_in_peft(target, case):
    base, folder, wanted = case
    with ggufsmith.load(base, lora=folder, **target.options()) as model:
        assert mean_kl(wanted, model.logits(IDS)) <= MOST_KL
        with model.session() as session:
            session.feed(IDS[:-3])
            assert mean_kl(wanted[-3:], np.array([session.feed([x]) for x in IDS[-3:]])) <= MOST_KL
