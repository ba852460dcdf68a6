import mindspore as ms
import pytest
from mindspore.train import model as model_module


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    ms.set_context(mode=ms.GRAPH_MODE if request.param == "graph" else ms.PYNATIVE_MODE)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


@pytest.fixture
def sinking(monkeypatch):
    """Stand in for the device's queue, which like an iterator begins at the dataset's init step."""
    real = model_module.context

    class OnAscend:
        def __getattr__(self, name):
            return getattr(real, name)

        def get_context(self, key):
            return "Ascend" if key == "device_target" else real.get_context(key)

    class Queue:
        def __init__(self, data, sinks, size, epochs):
            self.passes, self.size = data.create_tuple_iterator(num_epochs=epochs), size
            self._reset = self.passes._reset

        def __iter__(self):
            for _ in range(self.size):
                yield next(self.passes, None) or next(self.passes)

        continue_send = stop_send = release = lambda self: None

    monkeypatch.setattr(model_module, "context", OnAscend())
    monkeypatch.setattr(model_module, "DatasetHelper", Queue)
    monkeypatch.setattr(model_module, "connect_network_with_dataset", lambda network, _: network)
    return Queue
