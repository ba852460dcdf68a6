"""What must hold for tensors on any device. Each device's tests subclass this."""

import weakref

import numpy as np
import torch

import stepsignal as ss
from helpers import recorded


class TensorValues:
    device = None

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
            tracker.record(loss=squares.sum(), squares=squares)
            assert graph() is not None
            del squares
            assert graph() is None
