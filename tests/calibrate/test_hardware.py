"""The products on a device of torch's: a GPU if there is one, and else its CPU."""

import numpy as np
import pytest

from ggufsmith.calibrate import hardware, products
from ggufsmith.calibrate.products import Covariance, Factor, computing_on, multiply
from ggufsmith.convert import convert
from ggufsmith.errors import Error
from ggufsmith.runtime.backends import Placement
from support.command import attempt
from support.graphs import attention_graph
from support.measures import mean_kl
from support.running import file_logits
from support.tiny import IDS, PROSE, tiny


@pytest.fixture
def sent(monkeypatch):
    """The shapes that go to the device, which takes even the smallest products."""
    import torch

    device, shapes, send = hardware.torch_device("gpu") or torch.device("cpu"), [], products._sent
    monkeypatch.setattr(hardware, "torch_device", lambda name: None if name == "cpu" else device)
    monkeypatch.setattr(products, "_WORTH_SENDING", 1)
    monkeypatch.setattr(products, "_SMALLEST_ON_GPU", 1)
    monkeypatch.setattr(products, "_sent", lambda x: shapes.append(x.shape) or send(x))
    return shapes


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_a_covariance_and_its_factor_are_those_of_float64(sent, name):
    x = np.random.default_rng(0).standard_normal((1500, 700), np.float32)
    exact = x.astype(float).T @ x
    with computing_on(2, hardware.torch_device(name)):
        covariance = Covariance(700)
        for part in np.split(x, 3):
            covariance.add(part)
        np.testing.assert_allclose(multiply(x.T, x), exact, atol=0.005)
        upper = np.triu(Factor(covariance.upper, 256).upper)
    np.testing.assert_allclose(upper.astype(float) @ upper.T, exact, atol=0.005)
    assert bool(sent) == (name == "gpu")


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_file_is_as_good_as_the_cpus_and_needs_no_ggml(sent, name, tmp_path):
    model, losses = tiny(name), []
    for device in ("cpu", "cuda"):
        assert not sent
        (path,) = convert(
            model.folder, tmp_path / device, type="Q4_1", calibrate=PROSE, device=device
        )
        losses.append(mean_kl(model.logits(), file_logits(path, IDS)))
    assert sent
    assert losses[1] == pytest.approx(losses[0], rel=0.3)


def test_a_gpu_that_nothing_has_is_refused(tmp_path):
    options = "-t", "Q4_0", "--calibrate", PROSE, "--device", "cuda:77", "-o", tmp_path
    outcome = attempt("convert", tiny().folder, *options)
    assert outcome.status and "torch has no device cuda:77" in outcome.err
    assert not list(tmp_path.iterdir())


def test_the_cache_type_holds_on_torchs_device_too(sent):
    graph = attention_graph(32)
    on_gpu = hardware.Hardware(Placement(device="cuda", cache_type="q8_0"))
    assert on_gpu.open(graph).in_blocks == set(graph.attentions)
    with pytest.raises(Error, match="choose f16 or q8_0"):
        hardware.Hardware(Placement(device="cuda", cache_type="q4_0"))
