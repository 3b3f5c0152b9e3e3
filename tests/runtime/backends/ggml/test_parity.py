"""Every architecture against transformers, and every stored type beside the cpu back end."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ggufsmith import arch, machine
from ggufsmith.container import Tensor, types
from ggufsmith.container.reader import read_gguf
from ggufsmith.errors import notices
from ggufsmith.graph import Graph, ops
from ggufsmith.quant.codec import decode, encode
from ggufsmith.runtime.backends import Placement, open_backend
from ggufsmith.runtime.backends.base import Batch, Run
from ggufsmith.runtime.backends.ggml import weights
from ggufsmith.runtime.backends.ggml.limits import MATRIX_TYPES
from support import tiny
from support.ggml_nodes import devices_of, op_name
from support.ggml_targets import CHOSEN
from support.graphs import EXPERTS, random_graph, random_tokens, stored_tensor
from support.measures import mean_kl
from support.running import MOST_KL

GPU_NAMES = ["gptj", "opt", "deci", "gemma2", "llama", "gemma3"]
MIXTURES = [
    name for name in tiny.NAMES if re.search(r'experts": [1-9]', json.dumps(tiny.fixture(name)))
]


def prompt_then_decode(backend, ids=tiny.IDS):
    """Logits for all of `ids`: the last two come one at a time, from the cache."""
    cuts = [0, len(ids) - 2, len(ids) - 1, len(ids)]
    steps = [Batch.whole(ids[start:stop], start) for start, stop in pairwise(cuts)]
    return np.concatenate([backend.step(batch)[0] for batch in steps])


def assert_matches(truth, logits):
    assert (kl := mean_kl(truth, logits)) < MOST_KL, kl
    assert (kl := mean_kl(truth[-2:], logits[-2:])) < MOST_KL, f"decoding: {kl}"


def plain_count(backend):
    """Of the attentions that are not flash. A router has a softmax too."""
    routers = sum(isinstance(op, ops.Experts) for op in backend.graph.ops)
    return len(devices_of(backend, "SOFT_MAX")) - routers


@pytest.mark.parametrize("name", tiny.NAMES)
def test_an_architecture_matches_transformers(target, path, truth):
    with target.open(arch.trace(read_gguf(path)).selecting_outputs()) as backend:
        assert_matches(truth, prompt_then_decode(backend))


@pytest.fixture
def native_path(name):
    return tiny.tiny(name).gguf(layout="native")


@pytest.mark.parametrize("name", ["gptj", "opt"])
def test_a_native_layout_matches_transformers(target, native_path, truth):
    with target.open(arch.trace(read_gguf(native_path))) as backend:
        assert_matches(truth, prompt_then_decode(backend))


@pytest.mark.parametrize("name", [*GPU_NAMES, "gpt-oss"])
def test_by_default_every_node_runs_on_the_gpu(gpu, path, truth):
    graph = arch.trace(read_gguf(path)).selecting_outputs()
    with gpu.open(graph, backend=None) as backend:
        assert_matches(truth, prompt_then_decode(backend))
        assert backend.device.is_gpu
        assert set(devices_of(backend)) == {backend.device.name}
        assert len(devices_of(backend, "FLASH_ATTN_EXT")) + plain_count(backend) == len(
            graph.attentions
        )


@pytest.mark.parametrize("name", GPU_NAMES)
def test_one_layer_runs_on_the_gpu_and_the_rest_on_the_cpu(gpu, path, truth):
    graph = arch.trace(read_gguf(path)).selecting_outputs()
    names = [op.weight.name for op in graph.ops if isinstance(op, ops.Linear)]
    with gpu.open(graph, gpu_layers=1) as backend:
        assert_matches(truth, prompt_then_decode(backend))
        on_gpu = backend.device.name
        stores = 2 * [on_gpu] + 2 * (len(graph.attentions) - 1) * ["CPU"]
        assert devices_of(backend, "SET_ROWS") == stores
        matrices = [on_gpu if name.startswith("blk.0.") else "CPU" for name in names]
        plain = devices_of(backend, "SOFT_MAX")  # plain attention multiplies twice more
        assert sorted(devices_of(backend, "MUL_MAT")) == sorted(matrices + 2 * plain)


@pytest.mark.parametrize("name", tiny.NAMES if CHOSEN else ["qwen35"])
def test_an_architecture_split_between_gpu_and_cpu_matches_transformers(gpu, path, truth):
    with gpu.open(arch.trace(read_gguf(path)).selecting_outputs(), gpu_layers=1) as backend:
        assert_matches(truth, prompt_then_decode(backend))
        assert set(devices_of(backend, "MUL_MAT")) == {backend.device.name, "CPU"}


@pytest.mark.parametrize("name", MIXTURES if CHOSEN else ["qwen3moe"])
def test_the_experts_can_stay_on_the_cpu(gpu, path, truth):
    with gpu.open(arch.trace(read_gguf(path)), cpu_experts=True) as backend:
        assert_matches(truth, prompt_then_decode(backend))
        assert set(devices_of(backend, "MUL_MAT_ID")) == {"CPU"}
        assert set(devices_of(backend, "MUL_MAT", "SET_ROWS")) == {backend.device.name}


@pytest.mark.parametrize("name", ["mixtral"])
def test_a_model_larger_than_memory_is_not_repacked(without_gpu, path, truth):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "available_memory", lambda: 1000)
        patch.setattr(weights, "_repacking_buffer_types", None)
        with without_gpu.open(arch.trace(read_gguf(path))) as backend:
            assert_matches(truth, prompt_then_decode(backend))


@pytest.mark.parametrize("name", ["gemma2", "deci", "gpt-oss"])
def test_attention_is_flash_where_the_device_has_it_and_plain_elsewhere(target, path, truth):
    graph = arch.trace(read_gguf(path))
    with target.open(graph) as backend:
        backend.step(Batch.whole(tiny.IDS))
        assert backend.device.is_gpu or not plain_count(backend)
        device_class, supports = type(backend.device), type(backend.device).supports

    def lacking_flash(device, node):
        return op_name(device.ggml, node) != "FLASH_ATTN_EXT" and supports(device, node)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_class, "supports", lacking_flash)
        with target.open(graph) as backend:
            assert_matches(truth, prompt_then_decode(backend))
            assert plain_count(backend) == len(graph.attentions)


@pytest.mark.parametrize("head_width", [64, 128, 256, 512])
def test_attention_at_the_head_widths_of_real_models(target, head_width):
    """CUDA has flash attention only for such heads. The first layer has a cap and a window."""
    graph = random_graph(width=64, hidden=64, head_width=head_width, heads=4, kv_heads=(2, 1))
    steps = [[Run(0, 0, 33), Run(1, 0, 7)], [Run(0, 33, 1), Run(1, 7, 1)], [Run(1, 8, 1)]]
    with open_backend(graph, Placement("numpy")) as exact, target.open(graph) as backend:
        for seed, runs in enumerate(steps):
            ids = random_tokens(sum(run.count for run in runs), seed)
            batch = Batch(ids, runs, np.arange(len(ids), dtype=np.int32))
            assert (kl := mean_kl(exact.step(batch)[0], backend.step(batch)[0])) < MOST_KL, kl
        if backend.device.family != "vulkan":  # where it depends on the driver
            plain = backend.device.family == "cuda" and head_width in (64, 512)
            assert len(devices_of(backend, "FLASH_ATTN_EXT")) == 2 - plain


@pytest.mark.parametrize(("head_width", "group"), [(64, 4), (80, 1), (96, 1), (128, 8), (256, 2)])
def test_a_long_text_and_a_run_of_decoding(one_target, head_width, group):
    """A GPU shares a long cache out among its cores, and replays a step that comes again."""
    sizes = {"width": 256, "hidden": 128, "heads": 8, "kv_heads": (8 // group,) * 2}
    graph = random_graph(**sizes, head_width=head_width, chosen=EXPERTS, context=800, long=800)
    steps = [[Run(0, 0, 760), Run(1, 0, 3)], *([Run(0, i, 1)] for i in range(760, 770))]
    steps += [[Run(0, 770 + i, 1), Run(1, 3 + i, 1)] for i in range(5)]
    with open_backend(graph, Placement("numpy")) as exact, one_target.open(graph) as backend:
        for seed, runs in enumerate(steps):
            ids = random_tokens(sum(run.count for run in runs), seed)
            batch = Batch(ids, runs, np.arange(len(ids), dtype=np.int32))
            kl = mean_kl(exact.step(batch)[0], backend.step(batch)[0])
            assert kl < MOST_KL, (runs, kl)


def assert_as_exact_as_the_cpu_back_end(target, type):
    """Both round activations to 8 bits, so each is held to the exact product of the weights."""
    sizes = {"width": 256, "hidden": 256, "head_width": 32, "heads": 8, "kv_heads": (4, 8)}
    graph = random_graph(type, **sizes, chosen=EXPERTS)
    ids = random_tokens(len(tiny.IDS))
    with open_backend(graph, Placement("numpy")) as exact, target.open(graph) as backend:
        truth, logits = prompt_then_decode(exact, ids), prompt_then_decode(backend, ids)
        assert set(devices_of(backend)) == {backend.device.name}
    with open_backend(graph, Placement("cpu")) as backend:
        ours = mean_kl(truth, prompt_then_decode(backend, ids))
    rounding = 2e-5  # ggml also rounds activations to BF16 or F16 for weights of those types
    # GPU kernels multiply the rounded activations by unsigned codes, and take the offset away
    # with exact sums. Codes from 0 to 15 have eight times the mean square of centred ones.
    factor = 1.5 if target.device == "cpu" else 12
    assert (kl := mean_kl(truth, logits)) < factor * ours + rounding, (kl, ours)


def random_blocks(random, type, rows, width):
    """Without the bit that this clears, no byte is a NaN or a part of one."""
    stored = random.integers(0, 256, (rows, type.row_bytes(width)), np.uint8) & 0xBF
    if type == types.NVFP4:  # its scales have no sign: the CPU ignores that bit, and CUDA does not
        stored.reshape(-1, type.block_bytes)[:, :4] &= 0x7F
    return stored


@pytest.mark.parametrize("type", types.NEWEST_TYPES, ids=str)
def test_a_type_is_multiplied_as_it_is_or_widened_for_an_older_ggml(target, type):
    random = np.random.default_rng(0)
    stored = random_blocks(random, type, 32, 256)
    weight = Tensor("weight", (32, 256), type, lambda start, stop: stored[start:stop])
    x, product = ops.Value(256), ops.Value(32)
    graph = Graph((ops.Input(x), ops.Linear(product, x, weight, None)), (product,))
    hidden = random.standard_normal((5, 256), np.float32)
    with notices() as said, target.open(graph) as backend:
        (found,) = backend.step(replace(Batch.whole([0] * 5), hidden=hidden))
    wanted = hidden @ decode(stored, type).T
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)  # 8-bit activations
    if lacking := {"0.12": ["Q2_0", "F8_E4M3"], "1.0": ["none"]}.get(target.name):
        assert sum("widened" in line for line in said) == (type.name in lacking)


@pytest.mark.parametrize("name", sorted(MATRIX_TYPES))
@pytest.mark.parametrize("sizes", [(1, 200), (4, 12)], ids=["one_and_many", "few"])
def test_a_type_at_the_sizes_that_choose_a_gpu_kernel(one_target, name, sizes):
    """A GPU has one kernel for a token, one for a few, and one for a prompt."""
    type, random = type_named(name), np.random.default_rng(0)
    if type in types.NATIVE_TYPES:
        stored = encode(random.standard_normal((256, 1024), np.float32), type)
    else:
        stored = random_blocks(random, type, 256, 1024)
    weight = Tensor("weight", (256, 1024), type, lambda start, stop: stored[start:stop])
    x, product = ops.Value(1024), ops.Value(256)
    graph = Graph((ops.Input(x), ops.Linear(product, x, weight, None)), (product,))
    with one_target.open(graph) as backend:
        for tokens in sizes:
            hidden = random.standard_normal((tokens, 1024), np.float32)
            (found,) = backend.step(replace(Batch.whole([0] * tokens), hidden=hidden))
            wanted = hidden @ decode(stored, type).T
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            assert error < 0.02, (tokens, error)  # 8-bit activations, times codes with an offset


@pytest.mark.parametrize(
    "type", [t for t in types.NATIVE_TYPES if t in types.KERNEL_TYPES], ids=str
)
def test_a_gpu_looks_up_the_rows_that_the_decoder_gives(gpu, type):
    stored = encode(np.random.default_rng(0).standard_normal((40, 512), np.float32), type)
    x, ids = ops.Value(512), [7, 39, 0, 7, 21]
    graph = Graph((ops.Embed(x, stored_tensor("table", stored, 512, type), "token"),), (x,))
    with gpu.open(graph) as backend:
        (found,) = backend.step(Batch.whole(ids))
        assert type != types.Q8_0 or devices_of(backend, "GET_ROWS") == [backend.device.name]
    np.testing.assert_allclose(found, decode(stored, type)[ids], atol=1e-5)


def type_named(name):
    known = filter(None, map(types.type_with_id, range(64)))
    return next(type for type in known if type.name == name)


@pytest.mark.parametrize("type", types.GRID_TYPES, ids=str)
def test_a_stored_type_beside_the_cpu_back_end(target, type):
    assert_as_exact_as_the_cpu_back_end(target, type)
