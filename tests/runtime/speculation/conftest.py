from types import SimpleNamespace

import pytest

import ggufsmith
from ggufsmith.runtime import engine
from ggufsmith.runtime.speculation import draft_model
from ggufsmith.runtime.speculation.odds import Odds


@pytest.fixture
def load(monkeypatch):
    """Loads a model on a made-up machine. There a step takes a second and `row` more for each
    further row, and a draft model's takes `share` of that. `machine.seconds` is its clock."""
    models = []

    def load(path, draft, row=0.02, share=0.01, **options):
        models.append(model := ggufsmith.load(path, threads=1, draft=draft, **options))
        model.machine = SimpleNamespace(row=row, share=share, seconds=0, rows=[], draft_rows=[])
        model.guesses = model._engine.speculator
        _time(model._engine.backend, model.machine, is_draft=False)
        if model.guesses and model.guesses.draft:
            _time(model.guesses.draft.backend, model.machine, is_draft=True)
        return model

    clock = SimpleNamespace(perf_counter=lambda: sum(model.machine.seconds for model in models))
    for module in engine, draft_model:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("ggufsmith.runtime.pace.STEP_SECONDS", 1000)
    yield load
    for model in models:
        model.close()


@pytest.fixture
def bold(monkeypatch):
    """A random model is sure of nothing. This has its guesses checked all the same."""
    monkeypatch.setattr(Odds, "chance", lambda *_: 0.75)


def _time(backend, machine, is_draft):
    def step(batch):
        (machine.draft_rows if is_draft else machine.rows).append(rows := len(batch.tokens))
        machine.seconds += (1 + machine.row * (rows - 1)) * (machine.share if is_draft else 1)
        return type(backend).step(backend, batch)

    backend.step = step
