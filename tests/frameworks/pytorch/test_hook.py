"""The model is one weight with the loss w**2, so every step's loss is known in advance."""

import copy
import inspect

import pytest
import torch
from torch import nn

import stepsignal as ss
from helpers import check_demo, check_page, firings
from stepsignal.adapters.torch import TrackerHook

ZERO = torch.zeros(1)


class Run:
    def __init__(self, optimizer=torch.optim.SGD, callbacks=(), **options):
        self.weight = nn.Parameter(torch.ones(1))
        self.optimizer = optimizer([self.weight], **{"lr": 0.25, **options})
        self.criterion = nn.MSELoss()
        self.history = ss.History()
        self.tracker = ss.Tracker([self.history, *callbacks])

    def hook(self, **options):
        return TrackerHook(self.tracker, self.optimizer, criterion=self.criterion, **options)

    def loss(self, scale=1.0):
        return self.criterion(self.weight * scale, ZERO)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def take_steps(self, items):
        for _ in items:
            self.step()

    @property
    def losses(self):
        assert self.history.window().steps_of("loss").tolist() == [*range(1, self.tracker.step + 1)]
        return self.history.window()["loss"].tolist()


def quartering(steps):
    return [0.25**step for step in range(steps)]


def test_each_update_is_a_step_with_its_own_loss():
    run = Run()
    with run.hook():
        assert run.tracker.native is run.optimizer
        for _ in range(5):
            run.step()
    assert run.losses == quartering(5)


def test_accumulation_gives_one_step_with_the_undivided_mean():
    callback, fired = firings(ss.Every(2))
    run = Run(callbacks=[callback], lr=0.0)
    with run.hook():
        for index in run.tracker.steps(range(16)):
            loss = run.loss(scale=index % 4)
            loss /= 4
            loss.backward()
            if index % 4 == 3:
                run.optimizer.step()
    assert run.losses == [(0 + 1 + 4 + 9) / 4] * 4
    assert fired == [2, 4]


def test_the_criterions_losses_take_added_weights_and_can_be_discarded():
    run = Run(lr=0.0)
    run.tracker = ss.Tracker([run.history], reduce={"loss": ss.Weighted("n"), "n": "sum"})
    with run.hook() as hook:
        run.loss(scale=float("inf"))
        hook.add(n=1)
        run.tracker.discard()
        for scale, n in ((1, 3), (3, torch.tensor(1))):
            run.loss(scale).backward()
            run.tracker.add(n=n)
        run.optimizer.step()
        run.loss()
        run.tracker.add(loss=7.0, n=2)
        run.optimizer.step()
    assert (run.losses, run.history.window()["n"].tolist()) == ([3, 7], [4, 2])


def test_evaluation_leaves_the_loss_alone():
    run = Run()
    with run.hook():
        with torch.no_grad():
            run.loss(scale=100)
        with run.tracker.run("eval"):
            run.loss(scale=100)
        run.step()
    assert run.losses == [1.0]


def test_a_model_that_trains_in_eval_mode_has_a_loss():
    run = Run()
    with run.hook(model=nn.Identity().eval()):
        run.step()
    assert run.losses == [1.0]


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.newer_torch)])
def test_an_update_that_the_scaler_skips_is_a_step(fused):
    run, scaler = Run(fused=fused), torch.amp.GradScaler("cpu")
    with run.hook(scaler=scaler):
        for step in range(1, 5):
            run.optimizer.zero_grad()
            scaler.scale(run.loss()).backward()
            if step == 2:
                run.weight.grad.fill_(torch.inf)
            scaler.step(run.optimizer)
            scaler.update()
    assert run.losses == [1, 0.25, 0.25, 0.0625]
    assert "step" not in vars(scaler)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_lbfgs_records_the_loss_that_its_step_returns(by_keyword):
    run, calls = Run(torch.optim.LBFGS, lr=0.1, max_iter=5), []

    def closure():
        run.optimizer.zero_grad()
        calls.append(run.loss())
        calls[-1].backward()
        hook.add(call=len(calls))
        return calls[-1]

    with run.hook() as hook:
        step = run.optimizer.step
        returned = [(step(closure=closure) if by_keyword else step(closure)).item() for _ in "abc"]
    assert len(calls) == 15
    assert run.losses == returned
    assert run.history.window()["call"].tolist() == [1, 6, 11]


class Subclass(torch.optim.SGD):
    fail = False

    def step(self, closure=None):
        if self.fail:
            raise MemoryError
        return super().step(closure)


def test_a_subclass_that_calls_super_counts_once_also_after_an_error():
    Run()  # makes PyTorch wrap the base class's step too
    run = Run(Subclass)
    with run.hook():
        run.step()
        run.optimizer.fail = True
        with pytest.raises(MemoryError):
            run.step()
        run.optimizer.fail = False
        run.step()
        run.step()
    assert run.losses == quartering(3)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, Subclass])
@pytest.mark.parametrize("part", ["criterion", "fullgraph loss", "optimizer", "whole step"])
def test_compiled_code(part, optimizer):
    torch.compiler.reset()
    Run()
    run = Run(optimizer)
    if part == "criterion":
        run.criterion = torch.compile(run.criterion, backend="aot_eager")
    elif part == "fullgraph loss":
        run.loss = torch.compile(run.loss, backend="aot_eager", fullgraph=True)
    elif part == "optimizer":
        run.optimizer.step = torch.compile(run.optimizer.step, backend="aot_eager")
    else:
        run.step = torch.compile(run.step, backend="aot_eager")
    with run.hook():
        for _ in range(12):
            run.step()
    run.step()
    assert run.losses == quartering(12)


@pytest.mark.newer_torch
def test_a_loss_compiled_before_the_hook_is_absent_and_warned_of():
    torch.compiler.reset()
    run = Run()
    run.loss = torch.compile(run.loss, backend="aot_eager")
    run.step()
    with run.hook(), pytest.warns(UserWarning, match="before compiled code first runs"):
        run.step()
    assert run.tracker.step == 1
    assert "loss" not in run.history.window()


def test_accumulation_does_not_recompile_for_each_micro_batch():
    torch.compiler.reset()
    run = Run(lr=0.0)
    loss = torch.compile(run.loss, backend="aot_eager", fullgraph=True)  # raises at the 9th build
    with run.hook():
        for _ in range(2):
            for index in range(20):
                loss(torch.tensor(float(index % 2))).backward()
            run.optimizer.step()
    assert run.losses == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore:no step is recorded")
def test_the_hook_puts_nothing_of_the_hosts_into_a_compiled_graph():
    """Inductor would give up CUDA graphs. The meta device stands for any other than the CPU."""
    graphs, run = [], Run()

    def note(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    loss = torch.compile(lambda x: run.criterion(x, x * 2), backend=note, fullgraph=True)
    with run.hook():
        for _ in range(3):
            loss(torch.ones(2, device="meta", requires_grad=True))
    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op != "output"]
    assert "clone" in [node.target for node in nodes]
    assert {node.meta["example_value"].device.type for node in nodes} == {"meta"}


def test_added_values_go_to_the_coming_step_alone():
    run, buffer = Run(), torch.zeros(2)
    with run.hook() as hook:
        hook.add({"grad": {"norm": 1}}, loss=torch.tensor(2.0), buffer=buffer)
        hook.add(loss=4.0, grad={"norm": 2})
        buffer += 1
        run.step()
        run.step()
    window = run.history.window()
    assert run.losses == [3.0, 0.25]
    assert (window["grad/norm"].tolist(), window["buffer"].tolist()) == ([2], [[0, 0]])


def test_an_error_delivers_the_rows_and_removes_every_hook():
    run = Run()
    with pytest.raises(KeyboardInterrupt), run.hook():
        run.step()
        raise KeyboardInterrupt
    assert run.losses == [1.0]
    assert not run.criterion._forward_hooks
    assert not run.optimizer._optimizer_step_pre_hooks
    assert not run.optimizer._optimizer_step_post_hooks
    assert not inspect.getmodule(torch.optim.Optimizer)._global_optimizer_post_hooks


def test_a_model_that_owns_its_criterion_can_be_copied_and_saved_meanwhile(tmp_path):
    run = Run()
    with run.hook():
        average = copy.deepcopy(run.criterion)
        average(run.weight * 100, ZERO)
        torch.save(run.criterion, tmp_path / "whole.pt")
        run.step()
    assert run.losses == [1.0]


def test_an_ignored_stop_and_an_unseen_loss_get_warnings():
    run = Run()
    with run.hook():
        run.tracker.request_stop("enough")
        run.step()
        with pytest.warns(UserWarning, match="enough.*loop goes on"):
            run.step()
        with pytest.warns(UserWarning, match="no loss"):
            run.optimizer.step()
    assert run.history.window().steps_of("loss").tolist() == [1, 2]


def test_a_loop_that_steps_another_optimizer_is_warned_of_once():
    run = Run()
    hook, run.optimizer = run.hook(), torch.optim.Adam([run.weight])
    with pytest.warns(UserWarning, match=r"3 updates.*Adam.*the hook's \(SGD") as caught, hook:
        run.take_steps(run.tracker.steps(range(3)))
    assert (len(caught), run.tracker.step) == (1, 0)


def test_an_optimizer_that_is_replaced_in_mid_run_is_warned_of_soon():
    run = Run()
    with run.hook():
        run.step()
        run.optimizer = torch.optim.Adam([run.weight])
        with pytest.warns(UserWarning, match="enter a new hook"):
            run.take_steps(range(10))


def test_a_critic_may_take_many_updates_in_a_row():
    run, critic = Run(), Run()
    with run.hook():
        for _ in range(2):
            critic.take_steps(range(600))
            run.step()
        with pytest.warns(UserWarning, match="1000 updates"):
            critic.take_steps(range(1000))
    assert run.losses == quartering(2)


def test_losses_without_any_update_are_warned_of():
    run = Run()
    with pytest.warns(UserWarning, match="no call of its optimizer's step"), run.hook():
        run.loss().backward()


def test_bad_input_says_what_to_do():
    run = Run()
    with pytest.raises(TypeError, match=r"hook.add\(loss=loss\)"):
        TrackerHook(run.tracker, run.optimizer, criterion=nn.functional.mse_loss)
    with pytest.raises(TypeError, match="optimizer must be"):
        TrackerHook(run.tracker, run.criterion)
    run.criterion.reduction = "none"
    with pytest.raises(TypeError, match=r"one number, got shape \(2,\)"), run.hook():
        run.criterion(run.weight.expand(2), torch.zeros(2))


def test_the_demo_learns(tmp_path):
    check_demo("torch", tmp_path)


def test_the_examples_in_the_manual_run(tmp_path):
    check_page("docs/pytorch.md", tmp_path, "PyTorch", torch=30)
