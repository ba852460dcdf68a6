from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stepsignal as ss
from helpers import recorded, run_script


def test_dtypes_stay_exact():
    window = recorded({"b": jnp.array([1.5, 256], jnp.bfloat16), "i": jnp.int32(2**30 + 1)})
    assert (window["b"].tolist(), window["b"].dtype) == ([[1.5, 256]], np.float32)
    assert window["i"].tolist() == [2**30 + 1]


def test_a_donated_buffer_keeps_its_recorded_value():
    halve, history = jax.jit(lambda weight: weight / 2, donate_argnums=0), ss.History()
    weight = jnp.ones(1)
    with ss.Tracker([history], flush_every=100) as tracker:
        for _ in range(3):
            tracker.record(weight=weight)
            donated, weight = weight, halve(weight)
            assert donated.is_deleted()
        with pytest.raises(TypeError, match="'weight'.*deleted"):
            tracker.record(weight=donated)
    assert history.window()["weight"].tolist() == [[1], [0.5], [0.25]]


@pytest.mark.parametrize("name", ["loss", "other"])
def test_so_does_a_lone_scalar(name):
    halve, history = jax.jit(lambda loss: loss / 2, donate_argnums=0), ss.History()
    loss = jnp.ones(())
    with ss.Tracker([history]) as tracker:
        for _ in range(3):
            tracker.record({name: loss})
            donated, loss = loss, halve(loss)
            assert donated.is_deleted()
    assert history.window()[name].tolist() == [1, 0.5, 0.25]


def test_what_has_no_value_is_refused():
    constant = jnp.ones(())
    for function in (
        lambda x: recorded({"x": x}),
        lambda x: recorded({"x": constant}),
        lambda x: recorded({"x": constant, "y": constant}),
        lambda x: recorded({"x": x, "y": x}),
    ):
        with pytest.raises(TypeError, match="'x'.*traced"):
            jax.jit(function)(1.0)
    with pytest.raises(TypeError, match="'x'.*key_data"):
        recorded({"x": jax.random.key(0)})


def test_scalars_that_are_copied_together_stay_exact_and_survive_donation():
    plain = {"a": 0.5, "n": 2**30 + 1, "array": [1, 2], "b": float("inf"), "flag": True, "m": -1}
    history, values = ss.History(), {name: jnp.array(value) for name, value in plain.items()}
    values["half"], values["again"] = jnp.bfloat16(1.5), values["array"]
    with ss.Tracker([history]) as tracker:
        tracker.record(values, lr=0.1, listed=[values["a"], values["b"]])
        for name in plain:
            values[name].delete()
        with pytest.raises(TypeError, match="'a'.*deleted"):
            tracker.record(half=values["half"], a=values["a"])
    found = {name: history.window()[name].tolist()[0] for name in history.window().names}
    more = {"half": 1.5, "again": [1, 2], "lr": 0.1, "listed": [0.5, float("inf")]}
    assert repr(found) == repr({**plain, **more})


@pytest.mark.skipif(not hasattr(jax, "Ref"), reason="this JAX has none")
def test_a_ref_is_recorded_as_it_was():
    history, count, pair = ss.History(), jax.new_ref(jnp.int32(0)), jax.new_ref(jnp.zeros(2))
    with ss.Tracker([history]) as tracker:
        for _ in range(2):
            tracker.record(count=count, pair=pair)
            count[...] += 1
            pair[0] += 1
    assert history.window()["count"].tolist() == [0, 1]
    assert history.window()["pair"].tolist() == [[0, 0], [1, 0]]


def test_arrays_on_several_devices_and_outside_the_mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = run_script(Path(__file__).with_name("several_devices.py"), tmp_path)
    assert result.returncode == 0, result.stderr
