"""Saves, loads and steers the variables of a session."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from typing import Any, ContextManager, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import v1, variables_in
from stepsignal.adapters.tensorflow.session import resume, settings, variables
from stepsignal.adapters.tensorflow.session.copying import Copier, fetch_in_parts
from stepsignal.layers.protocols import ChecksCompleteness
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls

#: The operations that need a ``Saver``.
SAVING = ("save", "load", "load_weights", "roll_back")


class GraphControls(ReplayingControls, StagingControls):
    """What the controls of a plain session share with those that the hook brings."""

    def __init__(self, session: Any, **generators: Any) -> None:
        super().__init__(generators)
        self.session = session
        self._graph = session.graph
        self._savers: dict[tuple[int, ...], Any] = {}
        self._copiers: dict[Any, Copier] = {}
        self._settings: tuple[int, dict[str, Any], dict[str, Any]] = (-1, {}, {})

    def _opened(self, to_change: bool = False) -> ContextManager[Any]:
        """Return a context that gives a session with the model, in whose graph ops may be made."""
        raise NotImplementedError

    def scale(self, name: str, factor: float) -> None:
        behind = settings.variables_behind(self._graph, name)
        with self._opened(to_change=factor != 1) as session:
            for variable in behind:
                _assign(session, variable, session.run(variable) * factor)

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        rates: list[Any] = []
        with suppress(ValueError):  # a constant rate is in no snapshot, so the script's value holds
            rates = sorted(settings.variables_behind(self._graph, "lr"), key=lambda rate: rate.name)
        with self._opened() as session:
            return [float(rate) for rate in session.run(rates)]

    def optimizer_settings(self) -> Mapping[str, Any]:
        constants, adjustable = self._given_settings()
        with self._opened() as session:
            values = session.run(adjustable)
        return {**constants, **{name: float(value) for name, value in values.items()}}

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Assign the settings that are variables. No constant is in a snapshot."""
        _, adjustable = self._given_settings()
        with self._opened(to_change=True) as session:
            for name in adjustable.keys() & settings.keys():
                _assign(session, adjustable[name], settings[name])

    def _given_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._settings[0] != self._graph.version:
            self._settings = self._graph.version, *settings.given_settings(self._graph)
        return self._settings[1:]

    def find_non_finite(self) -> Mapping[str, float]:
        trained = {op.name: one for op, one in variables.trained_state_of(self._graph).items()}
        with self._opened() as session:
            return non_finite_among(fetch_in_parts(session, trained))

    def save(self, path: str) -> None:
        with self._opened() as session:
            saver = self._saver(variables.saved_state_of(self._graph))
            saver.save(session, path, write_meta_graph=False, write_state=False)
        self._save_random(path)

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        if self.session is None:  # an Estimator's model is in its checkpoint, and no step waits
            return None
        with self._opened() as session:
            saver = self._saver(variables.saved_state_of(self._graph))
            if saver not in self._copiers:
                trained = variables.trained_state_of(self._graph)
                self._copiers[saver] = Copier(self._graph, saver, trained)
            staged = self._copiers[saver].copy(session, buffers)
        if staged is None:
            return None
        write_variables, write_random = staged.write, self._copy_random()

        def write(path: str) -> None:
            write_variables(path)
            write_random(path)

        return staged._replace(write=write)

    def load(self, path: str) -> None:
        # A setting that was a constant in the saved graph keeps the script's value.
        saved = dict(tf.train.list_variables(path))
        new = [one for one in self._given_settings()[1].values() if one.op.name not in saved]
        left_alone = set(map(id, [*new, *self._iterators_to_leave(path)]))
        chosen = [one for one in variables.saved_state_of(self._graph) if id(one) not in left_alone]
        with self._opened(to_change=True) as session:
            self._saver(chosen).restore(session, path)
            resume.restart_inputs(session)
        resume.warn_of_random_ops(self._graph)
        self._load_random(path)

    def _iterators_to_leave(self, path: str) -> Iterable[Any]:
        return ()

    def load_weights(self, path: str) -> None:
        with self._opened(to_change=True) as session:
            self._saver(variables.weights_of(self._graph).values()).restore(session, path)

    def roll_back(self, path: str) -> None:
        with self._opened(to_change=True) as session:
            self._saver(variables.running_state_of(self._graph).values()).restore(session, path)
            # No checkpoint holds local variables, but they may hold sums of bad gradients.
            for local in variables_in(self._graph, v1.GraphKeys.LOCAL_VARIABLES).values():
                with suppress(tf.errors.FailedPreconditionError):  # it has not been initialized
                    if non_finite_among([(local.name, session.run(local))]):
                        session.run(local.initializer)

    def _saver(self, saveables: Iterable[Any]) -> Any:
        """Return a saver of these. It is built at first use, so other runs get no such ops."""
        chosen = list(saveables)
        key = tuple(map(id, chosen))
        if key not in self._savers:
            with internals.reopened(self._graph):
                self._savers[key] = v1.train.Saver(chosen, max_to_keep=None, name=resume.OWN_SCOPE)
        return self._savers[key]


class SessionControls(GraphControls, ChecksCompleteness):
    """Controls for a loop over a plain ``tf.Session``.

    Open the tracker once the variables are initialized, and any pretrained weights are restored.
    Pass by name any generators of Python or NumPy, apart from the global ones, that the loop uses.

    If the rate is fed, give the optimizer ``fed_rate * tf.Variable(1.0, trainable=False)`` for
    `Decay`. Compute a fed rate from the step or the epoch, because a resumed loop does not run the
    earlier epochs.

    An iterator in the graph resumes only if you add
    ``tf.data.experimental.make_saveable_from_iterator(iterator)`` to the collection
    ``SAVEABLE_OBJECTS``. Each snapshot then holds its shuffle buffer. Initialize it before the
    tracker opens. TensorFlow 1.15 corrupts an iterator that is restored twice, so keep it out of
    what your own ``Saver`` restores.
    """

    def __init__(self, session: Any, **generators: Any) -> None:
        if not hasattr(session, "sess_str"):
            raise TypeError(f"expected a tf.Session, got {session!r}; a monitored one takes a hook")
        super().__init__(session, **generators)
        if self._objects:
            raise TypeError(f"{sorted(self._objects)} must be random generators of Python or NumPy")
        self._is_checked = False
        self._loaded_path: str | None = None
        #: The handles of the iterators that the script has initialized before its first update.
        self._restarted: set[Any] = set()

    @contextmanager
    def _opened(self, to_change: bool = False) -> Iterator[Any]:
        if not self._graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES):
            raise ValueError(f"the session's graph has no variables; {resume.REMEDY}")
        try:
            with self._graph.as_default():
                yield self.session
        except tf.errors.FailedPreconditionError as error:
            cause = error.message.splitlines()[0]
            raise ValueError(f"the session cannot be read ({cause}); {resume.REMEDY}") from error

    def check_complete(self) -> None:
        if not self._is_checked:
            self.find_non_finite()  # raises for a variable that has not been initialized
            resume.watch_until_update(self.session, self._restarted)
            self._is_checked = True

    def get(self, name: str) -> Any:
        source = settings.fixed_source_of(self._graph, name)
        with self._opened() as session:
            return session.run(source) if tf.is_tensor(source) else source

    def has_loss_scaler(self) -> bool:
        return any("loss_scale" in op.name for op in variables_in(self._graph, "variables"))

    def load(self, path: str) -> None:
        super().load(path)
        self._loaded_path = path

    def after_skipping(self) -> None:
        """Put back the saveable iterators that the resumed epoch has initialized again."""
        super().after_skipping()
        path, self._loaded_path = self._loaded_path, None
        iterators = variables.iterators_of(self._graph)
        restarted = [iterators[handle] for handle in iterators if handle in self._restarted]
        if path is not None and restarted:
            with self._opened() as session:
                self._saver(restarted).restore(session, path)

    def why_unable(self, operation: str) -> str | None:
        must_reopen = operation in SAVING and self._graph.finalized
        lack = internals.lack_for_reopening(self._graph) if must_reopen else None
        return lack or super().why_unable(operation)


def _assign(session: Any, variable: Any, value: Any) -> None:
    session.run(variable.initializer, {variable.initializer.inputs[1]: value})
