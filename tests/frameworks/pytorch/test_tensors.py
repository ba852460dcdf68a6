import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import stepsignal as ss
from helpers import recorded
from stepsignal.adapters.torch import TrackerHook
from torch_values import TensorValues

TRACERS = [lambda f, x: torch.vmap(f)(x)]
if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none
    TRACERS.append(torch.jit.trace)


class TestCpu(TensorValues):
    device = "cpu"


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(1, device="meta"), "meta device"),
        (torch.eye(2).to_sparse(), "sparse"),
        (FakeTensorMode().from_tensor(torch.ones(())), "traced"),
    ],
    ids=["meta", "sparse", "fake"],
)
def test_a_tensor_without_plain_data_is_refused(tensor, message):
    with pytest.raises(TypeError, match=f"'x'.*{message}"):
        recorded({"x": tensor})


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", TRACERS)
def test_a_traced_tensor_is_refused(trace):
    with pytest.raises(TypeError, match="'x'.*traced"):
        trace(lambda x: recorded({"x": x.sum()}), torch.ones(2))


def test_a_lazy_device_gives_the_right_values_and_one_warning(caplog):
    pytest.importorskip("torch._lazy.ts_backend").init()
    rows = [{"loss": torch.tensor(float(step)).to("lazy") * 2} for step in range(4)]
    assert recorded(*rows, flush_every=2)["loss"].tolist() == [0, 2, 4, 6]
    assert caplog.text.count("the device 'lazy' is not supported") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.cuda
class TestCuda(TensorValues):
    device = "cuda"

    def test_a_window_synchronizes_once(self):
        loss = torch.ones((), device="cuda")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                recorded(*[{"loss": loss, "count": loss.long()}] * 100, flush_every=25)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(one.message) for one in caught) == 4

    def test_with_overlap_a_closing_window_does_not_wait(self):
        history, loss = ss.History(), torch.ones((), device="cuda")
        recorded(*[{"loss": loss * 2}] * 2, flush_every=2, overlap=True)  # a first use may wait
        with ss.Tracker([history], flush_every=2, overlap=True) as tracker:
            torch.cuda._sleep(10**9)
            for step in range(2):
                tracker.record(loss=loss * step)
            assert not torch.cuda.current_stream().query()
        assert history.window()["loss"].tolist() == [0, 1]

    def test_a_window_that_the_clock_closes_does_not_wait(self, monkeypatch, tmp_path):
        monkeypatch.setattr("stepsignal.rows.schedule.DEFAULT_SECONDS", 0)  # each step closes one
        history, loss = ss.History(), torch.ones((), device="cuda")
        with ss.Tracker([history, *ss.defaults(tmp_path, snapshot=None)]) as tracker:
            for _ in range(3):  # a first use may wait for its memory and its kernels
                tracker.record(loss=loss * 7)
            tracker.flush()
            torch.cuda._sleep(2 * 10**9)
            for step in range(2):
                tracker.record(loss=loss * step)
            assert not torch.cuda.current_stream().query()
            assert len(history.window()) == 3
            torch.cuda.synchronize()
            torch.cuda._sleep(2 * 10**9)
            tracker.record(loss=loss * 2)
            assert not torch.cuda.current_stream().query()
            assert history.window()["loss"].tolist() == [7, 7, 7, 0, 1]
        assert history.window()["loss"].tolist() == [7, 7, 7, 0, 1, 2]

    def test_a_value_from_a_side_stream_is_complete(self):
        side = torch.cuda.Stream()
        for value in (3.0, 7.0):  # the first may wait for its memory and its kernels
            history = ss.History()
            with ss.Tracker([history]) as tracker, torch.cuda.stream(side):
                torch.cuda._sleep(10**8)
                tracker.record(loss=torch.full((), value, device="cuda"))
            assert history.window()["loss"].tolist() == [value]

    def test_compiled_micro_batches_keep_their_losses_and_their_cuda_graphs(self):
        weight, criterion = torch.nn.Parameter(torch.ones(1, device="cuda")), torch.nn.MSELoss()
        weight.grad, optimizer = torch.zeros_like(weight), torch.optim.SGD([weight], 0.0)
        loss = torch.compile(lambda x: criterion(weight * x, x * 0), mode="reduce-overhead")
        history = ss.History()
        with TrackerHook(ss.Tracker([history]), optimizer, criterion=criterion):
            for _ in range(5):
                for x in (1.0, 3.0):
                    loss(torch.full((1,), x, device="cuda")).backward()
                optimizer.step()
        assert history.window()["loss"].tolist() == [5] * 5
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    def test_a_graph_replay_does_not_overwrite_a_value(self):
        history, graph = ss.History(), torch.cuda.CUDAGraph()
        counter = torch.zeros((), device="cuda")
        with torch.cuda.graph(graph):
            counter += 1
        with ss.Tracker([history]) as tracker:
            for _ in range(3):
                graph.replay()
                tracker.record(loss=counter)
        assert history.window()["loss"].tolist() == [1, 2, 3]

    def test_the_capture_of_an_update_is_refused(self):
        weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
        weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.1)
        hook, graph = TrackerHook(ss.Tracker(), optimizer), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match="being captured"), hook, torch.cuda.graph(graph):
            optimizer.step()
