"""After a fork, ggml's CPU device works and a GPU says that it cannot."""

import gc

import pytest

import ggufsmith
from ggufsmith import Error
from support.forking import in_child
from support.tiny import IDS


def test_a_child_runs_an_inherited_model_and_a_new_one(without_gpu, path):
    model = ggufsmith.load(path, **without_gpu.options())
    expected = model.logits(IDS[:3])  # so short that this thread's OpenMP team computes it

    def child():
        with ggufsmith.load(path, **without_gpu.options()) as new:
            assert (new.logits(IDS[:3]) == expected).all()
        assert (model.logits(IDS[:3]) == expected).all()
        model.close()

    in_child(child)
    assert (model.logits(IDS[:3]) == expected).all()


def test_a_child_is_refused_the_gpu_and_leaves_it_to_the_parent(gpu, path):
    models = [ggufsmith.load(path, **gpu.options()) for _ in range(2)]
    expected = models[0].logits(IDS[:3])

    def child():
        for use in lambda: models[0].logits([1]), lambda: ggufsmith.load(path, **gpu.options()):
            with pytest.raises(Error, match=r"cannot be used after fork\(\).*spawn"):
                use()
        with ggufsmith.load(path, **gpu.options(device="cpu")) as on_cpu:
            assert on_cpu.logits(IDS[:3]) == pytest.approx(expected, abs=0.05)
        models[0].close()
        models.clear()
        gc.collect()

    in_child(child)
    for model in models:
        assert model.logits(IDS[:3]) == pytest.approx(expected, abs=1e-4)
