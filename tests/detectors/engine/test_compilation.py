"""Automatic compilation changes no result. The tests force it on the CPU."""

import pytest
import torch
from torch import nn

from detectors.engine import compilation
from tests.detectors.engine.test_trainer import run_training, serialize_state
from tests.studies import run_locally, write_study

SHORT_RUN_OVERRIDES = ("train.steps=3", "model.backbone.depth=1")


class CallCounter(nn.Module):
    """A stateful neck that counts its calls in training mode."""

    calls = 0

    def forward(self, feature_maps):
        self.calls += self.training
        return {**feature_maps, "c3": feature_maps["c3"] * self.calls}


def compile_correctly(graph, _):
    return graph


def compile_with_wrong_outputs(graph, _):
    return lambda *args: [2 * output for output in graph(*args)]


def compile_with_wrong_gradients(graph, _):
    return lambda *args: [2 * output - output.detach() for output in graph(*args)]


def compile_with_error(graph, _):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("backend", "expected_error"),
    [
        (compile_correctly, None),
        (compile_with_wrong_outputs, "it gives the losses"),
        (compile_with_wrong_gradients, "it gives the gradient norm"),
        (compile_with_error, "no C compiler"),
    ],
)
def test_automatically_compiled_run_equals_eager_run(
    make_config, monkeypatch, caplog, backend, expected_error
):
    def compile_with_backend(eager, _):
        torch.compiler.reset()
        return eager.compile_graph(with_loss=False, backend=backend)

    eager = run_training(make_config(*SHORT_RUN_OVERRIDES))
    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    monkeypatch.setattr(compilation, "compile_pass", compile_with_backend)
    actual = run_training(make_config(*SHORT_RUN_OVERRIDES))
    assert serialize_state(actual) == serialize_state(eager)
    assert (expected_error or "compiled") in actual.compile_status
    warnings = [record.message for record in caplog.records if record.name == compilation.__name__]
    assert [expected_error in text for text in warnings] == [True] * bool(expected_error)


def test_stateful_plugin_skips_compilation_probe(make_config, monkeypatch):
    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    override = f"model.neck.context={__name__}:CallCounter"
    trainer = run_training(make_config(*SHORT_RUN_OVERRIDES, override))
    assert trainer.compile_status is None and trainer.model.neck[0].calls == 3


def test_run_interrupted_while_compiling_resumes_without_compiling(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(compilation, "should_compile", lambda *_: True)
    monkeypatch.setattr(compilation, "compile_pass", raise_interrupt)
    file = write_study(tmp_path, set={"train.steps": 3})
    with pytest.raises(KeyboardInterrupt):
        run_locally(file, tmp_path / "store")
    plan, store = run_locally(file, tmp_path / "store")
    attempts = store.get_run_directory(plan.runs[0].id).provenance.read().attempts
    assert [attempt.compiling for attempt in attempts] == ["begun", "not tried again"]
    assert store.get_status(plan.runs[0].ref).state == "done"
