"""What must hold for tensors on any device. Each device's tests subclass this."""

import weakref

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsignal as ss
from helpers import recorded

SCALARS = [
    torch.tensor(0.1),
    torch.tensor(float("nan")),
    torch.tensor(0.1, dtype=torch.float64, requires_grad=True),
    torch.tensor(0.1, dtype=torch.bfloat16),
    torch.tensor(1001),
    torch.tensor(2**62 + 1),
    torch.tensor(True),
]
ARRAYS = [torch.ones(1), torch.arange(4).reshape(2, 2)]
VALUES = st.tuples(st.sampled_from([*SCALARS, *SCALARS, *ARRAYS, 2**70, "a"]), st.booleans())


class TensorValues:
    device = None

    def test_many_values_come_back_as_each_would_alone(self):
        def placed(value, on_device):
            if not torch.is_tensor(value):
                return value
            return value.to(self.device if on_device else "cpu", copy=True)

        def spelled(value):
            return repr(value.tolist() if hasattr(value, "tolist") else value)

        @settings(max_examples=50)
        @given(st.lists(st.dictionaries(st.sampled_from("abcdef"), VALUES), max_size=4))
        def check(rows):
            rows, history = [row for row in rows for _ in range(2)], ss.History()
            with ss.Tracker([history], flush_every=4) as tracker:
                for row in rows:
                    values = {name: placed(*value) for name, value in row.items()}
                    tracker.record(values)
                    for tensor in filter(torch.is_tensor, values.values()):
                        tensor.detach().zero_()
            for row, found in zip(rows, history.window().rows()):
                expected = {name: spelled(value) for name, (value, _) in row.items()}
                assert {name: spelled(found[name]) for name in found if len(name) == 1} == expected

        check()

    def test_a_name_may_change_its_kind_after_rows_of_scalars(self):
        for other in (0.1, "a", None, {"x": 2}, torch.ones(1), torch.tensor(2.0).to(self.device)):
            history = ss.History()
            with ss.Tracker([history]) as tracker:
                for b in (torch.tensor(1.0), torch.tensor(1.0), other, torch.tensor(3.0)):
                    tracker.record(a=torch.tensor(0.5), b=b)
            rows = history.window().rows()
            expected = other.cpu().tolist() if torch.is_tensor(other) else other
            found = {"x": rows[2]["b/x"]} if isinstance(other, dict) else rows[2].get("b")
            assert np.asarray(found).tolist() == expected
            assert ([row["a"] for row in rows], rows[3]["b"]) == ([0.5] * 4, 3)

    def test_every_dtype_stays_exact(self):
        values = {
            "bfloat16": torch.tensor([1.5, 256], dtype=torch.bfloat16),
            "bool": torch.tensor(True),
            "int64": torch.tensor(2**62 + 1),
            "half": torch.tensor(0.1, dtype=torch.float16),
            "double": torch.tensor(0.1, dtype=torch.float64),
            "complex": torch.tensor([1 + 2j]),
            "transposed": torch.arange(6, dtype=torch.int16).reshape(2, 3).T,
            "empty": torch.zeros(0, 3, dtype=torch.int8),
        }
        window = recorded(*[{name: value.to(self.device) for name, value in values.items()}] * 2)
        for name, value in values.items():
            assert window[name].tolist() == [value.tolist()] * 2
        assert window["bfloat16"].dtype == np.float32

    def test_a_later_change_in_place_is_not_seen(self):
        history, buffer = ss.History(), torch.ones(2).to(self.device)
        with ss.Tracker([history]) as tracker:
            tracker.record(scalar=buffer[0], array=buffer)
            tracker.record_loop(2, each={"scalar": buffer})
            buffer /= 4
        assert history.window()["scalar"].tolist() == [1, 1, 1]
        assert history.window()["array"].tolist() == [[1, 1]]

    def test_no_graph_stays_alive(self):
        class Marker:
            pass

        weight = torch.ones(3).to(self.device).requires_grad_()
        with ss.Tracker(flush_every=100).run("eval") as tracker:
            squares = weight * weight
            squares.grad_fn.metadata["marker"] = Marker()
            graph = weakref.ref(squares.grad_fn.metadata["marker"])
            tracker.record(loss=squares.sum(), mean=squares.mean(), squares=squares)
            assert graph() is not None
            del squares
            assert graph() is None
