"""Works out what kind of run a caller's fetches make, and what the hook must add to it."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence

import tensorflow as tf

from stepsignal.adapters.tensorflow import graph as structure
from stepsignal.adapters.tensorflow.graph import ancestors, elements_of, op_of, v1
from stepsignal.adapters.tensorflow.outfeed import Outfeed, rings_in
from stepsignal.adapters.tensorflow.session.reads import GATE, SETTING, Reads, TrainingOps
from stepsignal.adapters.tensorflow.session.tensors import find, graph_loss, resolve_all

_MAX_PLANS = 1000


class Plan(NamedTuple):
    """What kind of run one set of fetches and feeds makes, and what the hook adds to it."""

    request: Any  # what the hook adds to the run
    fetched: Sequence[Any]  # the key of each of its results
    read_after: bool  # whether variables need a second run to be current
    is_step: bool = False
    is_micro_batch: bool = False
    sets_step: bool = False
    trains_others: bool = False  # whether it updates weights without being a step
    updates: Collection[Any] = ()  # its ops that write a variable
    missing: Mapping[str, Any] = {}  # the names it cannot fetch, each with any unfed placeholder
    constants: Mapping[str, Any] = {}  # the settings that need no fetch


class Planner:
    """Makes and caches a `Plan` for each set of fetches and feeds in one graph.

    It adds its ops in the constructor, because the graph is finalized once a session exists.
    """

    def __init__(
        self, graph: Any, tensors: Any, dependencies: Sequence[Any], trainers_loss: Any
    ) -> None:
        self.graph = graph
        self._has_outfeed = isinstance(tensors, Outfeed)
        self.ring = next(iter(rings_in(graph, tensors)), None) if self._has_outfeed else None
        self.ops = TrainingOps(graph, self.ring)
        self.names_its_loss = isinstance(tensors, dict) and "loss" in tensors
        if tensors is None:
            loss = graph_loss(graph) if trainers_loss is None else trainers_loss
            tensors = {} if loss is None else {"loss": loss}
        named = {} if self._has_outfeed else tensors
        self.sources = resolve_all(named, graph, trainers_loss)
        first = [op_of(find(item, graph)) for item in dependencies]
        self.reads = Reads(graph, self.sources, first, self.ops, self.ring)
        self._plans: dict[Any, tuple[Plan, Any]] = {}
        self._callers_inputs: set[Any] = set()
        self._distances: dict[tuple[Any, str], int] = {}
        self._first_passes: dict[tuple[Any, Any], bool] = {}
        #: The optimizer settings that each step fetches: by name, the result of `sources_of`.
        self.settings: dict[str, dict[Any, Any]] = {}
        #: The values of those settings in the step that is being recorded.
        self.used: dict[str, Any] | None = None

    def require_ring(self) -> None:
        if self._has_outfeed and self.ring is None:
            raise ValueError("the outfeed is not written in this graph; run outfeed.write(...)")

    def watch(self, name: str, sources: dict[Any, Any]) -> None:
        """Fetch an optimizer setting in every later step."""
        self.settings[name] = sources
        self._plans.clear()

    def take_settings(self, plan: Plan, values: dict[Any, Any]) -> None:
        """Move the watched settings out of a run's ``values`` and into `used`."""
        self.used = {
            name: values.pop((SETTING, name), plan.constants.get(name)) for name in self.settings
        }

    @property
    def default_phase(self) -> str:
        if self.graph.get_collection(v1.GraphKeys.EVAL_STEP):
            return "eval"
        return "train" if self.ops.of_steps else "predict"

    def plan(self, fetches: Any, feed_dict: Any, training: bool) -> Plan:
        is_op = type(fetches) is tf.Operation  # spares the usual case the cost of flatten
        wanted, feeds = [fetches] if is_op else tf.nest.flatten(fetches), feed_dict or ()
        key = (training, len(wanted), *map(_identity, wanted), *map(_identity, feeds))
        known = self._plans.get(key)
        if known is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            fed = {element.name for element in elements_of(self.graph, feeds)}
            plan = self._make_plan(ancestors(elements_of(self.graph, wanted), fed), fed, training)
            # The entry keeps the fetches and feeds alive, so that their ids are not reused.
            known = self._plans[key] = plan, [*wanted, *feeds]
        return known[0]

    def _make_plan(self, reached: set[Any], fed: set[str], training: bool) -> Plan:
        inputs = set(filter(structure.is_input, reached))
        self._callers_inputs |= inputs
        updates = frozenset(filter(structure.updates_a_variable, reached))
        is_step = not self.ops.of_steps.isdisjoint(reached)
        extra = ancestors(self.reads.tensors.values(), fed) - reached
        forbidden = structure.descendants(filter(self._is_forbidden, extra), extra, fed)
        fetch: dict[Any, Any] = {
            name: tensor
            for name, tensor in self.reads.tensors.items()
            if tensor.name in fed or tensor.op not in forbidden
        }
        first = self.reads.dependencies
        needed = ancestors([first], fed) - reached if first else set()

        if training:
            is_batch = False
            is_micro_batch = bool(updates) and any("gradient" in op.name for op in reached)
        else:
            needs_input = any(map(structure.is_input, extra))
            is_micro_batch = False
            may_be_batch = bool(updates or inputs or fed or not needs_input)
            can_fetch_enough = len(fetch) == len(self.reads.tensors) or bool(fetch and updates)
            is_batch = may_be_batch and self._may_run(needed) and can_fetch_enough
        is_inference = bool(inputs or fed) and not (updates or self.ops.of_steps)
        is_work = is_step or is_batch or is_inference
        missing = self._missing(fetch, extra, fed) if is_work else {}
        if not (is_batch or (training and (is_step or is_micro_batch))):
            sets_step = training and not self.ops.setters.isdisjoint(reached)
            return Plan(None, (), read_after=sets_step, sets_step=sets_step, missing=missing)

        reads = self.reads.variables_after(reached) if self._may_run(needed) else None
        fetch.update(reads or {})
        if training and is_step:
            gates = enumerate(gate.tensor for gate in self.ops.gates)
            fetch.update({(GATE, index): gate for index, gate in gates if gate.op in reached})
        constants = {}
        settings = self.settings if is_step else {}
        for name, sources in settings.items():
            source = next((sources[op] for op in sources if op is None or op in reached), None)
            if tf.is_tensor(source):
                fetch[SETTING, name] = source
            else:
                constants[name] = source
        return Plan(
            request=v1.train.SessionRunArgs(list(fetch.values())),
            fetched=list(fetch),
            read_after=reads is None and bool(self.reads.variables),
            is_step=is_step,
            trains_others=is_micro_batch and not is_step and bool(self._weights_written(updates)),
            is_micro_batch=is_micro_batch,
            updates=updates,
            missing=missing,
            constants=constants,
        )

    def _missing(self, fetch: Collection[Any], extra: set[Any], fed: set[str]) -> dict[str, Any]:
        """Return the names that a run cannot fetch, each with a placeholder it lacks, or None."""
        missing = {name: None for name in self.reads.tensors if name not in fetch}
        if not missing:
            return missing
        for unfed in [op for op in extra if op.type == "Placeholder"]:
            users = structure.descendants([unfed], extra, fed)
            missing.update(
                {name: unfed.name for name in missing if self.reads.tensors[name].op in users}
            )
        return missing

    def _weights_written(self, updates: Collection[Any]) -> set[Any]:
        weights = structure.variables_in(self.graph, "trainable_variables")
        return {op for op in weights if not structure.writers_of(weights[op]).isdisjoint(updates)}

    def is_first_pass(self, plan: Plan, step: Plan) -> bool:
        """Return whether a run only moves the step's weights to where it takes its gradient.

        The first pass of sharpness-aware minimization (SAM) is such a run.
        """
        key = plan.updates, step.updates
        if key not in self._first_passes:
            has_optimizer = any(map(structure.is_optimizer_op, plan.updates))
            is_same = self._weights_written(plan.updates) <= self._weights_written(step.updates)
            self._first_passes[key] = is_same and not has_optimizer
        return self._first_passes[key]

    def is_computed(self, name: str) -> bool:
        """Return True if the name is that of a computed tensor, and False for a variable."""
        return name in self.reads.tensors

    def distance(self, plan: Plan, name: str) -> int:
        """Return how many ops a tensor needs besides those that the run's updates need."""
        key = plan.updates, name
        if key not in self._distances:
            self._distances[key] = len(ancestors([self.sources[name]]) - ancestors(plan.updates))
        return self._distances[key]

    def _may_run(self, extra_ops: set[Any]) -> bool:
        return not any(map(self._is_forbidden, extra_ops))

    def _is_forbidden(self, op: Any) -> bool:
        """Return whether the hook must not add an op, since it trains or needs or takes input."""
        return op in self.ops.all or op in self._callers_inputs or op.type == "Placeholder"


def _identity(item: Any) -> Any:
    return item if isinstance(item, str) else id(item)
