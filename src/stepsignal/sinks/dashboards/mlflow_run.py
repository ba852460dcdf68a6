"""Writes to one run of MLflow, within the limits of its stores."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Iterable, Iterator
from urllib.parse import urlparse

from stepsignal.rows.media import Histogram, Image, Text
from stepsignal.sinks.dashboards.names import Names, shortened, writable
from stepsignal.sinks.dashboards.points import Point
from stepsignal.sinks.dashboards.sent import Sent
from stepsignal.support.config import flat_config
from stepsignal.support.errors import logger
from stepsignal.support.stops import Outcome

_MOST_METRICS_PER_CALL = 999  # a call takes 1,000 items, and one is a tag
_MOST_PARAMETERS_PER_CALL = 25  # a request may have 1 MB
_LONGEST_NAME = 245  # MLflow's 250, less room for a number that tells two apart
_LONGEST_VALUE = 5000
_THUMBNAIL_SIDE = 256


class StoreNames(Names):
    """Names that MLflow's stores accept.

    The file store keeps a name as a path, so ``loss`` and ``loss/aux`` cannot both be there.
    """

    def __init__(self) -> None:
        super().__init__("MLflow", self._acceptable)
        self.use_store(False, ())

    def use_store(self, are_paths: bool, stored: Iterable[str]) -> None:
        """Note whether the store keeps names as paths, and which names it already has."""
        self._are_paths = are_paths
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for name in stored:
            self._note_path(name)

    def _acceptable(self, name: str) -> str:
        parts = re.sub(r"[^/\w.\- ]", "_", name)[:_LONGEST_NAME].split("/")
        clean = "/".join(re.sub(r"^(\.$|\.\.|$)", "_", part) for part in parts)
        if not self._are_paths:
            return clean
        is_under_file = not self._files.isdisjoint(_folders_of(clean))
        parts = [clean.replace("/", "_")] if is_under_file else clean.split("/")
        return "/".join(shortened(part, _LONGEST_NAME) for part in parts)

    def _is_free(self, given: str) -> bool:
        return super()._is_free(given) and not (self._are_paths and given in self._folders)

    def _give(self, name: str, given: str) -> None:
        super()._give(name, given)
        self._note_path(given)

    def _note_path(self, given: str) -> None:
        self._files.add(given)
        self._folders.update(_folders_of(given))


def sent_tag(tracker_run_id: str | None) -> str:
    """Return the tag that tells what a tracker has sent. Several trackers may share a run."""
    return f"stepsignal.sent.{tracker_run_id}"


class RunWriter:
    def __init__(
        self, client: Any, run_id: Any, tracker_run_id: str, metrics: StoreNames, media: Names
    ) -> None:
        self._client, self.run_id, self._metrics, self._media = client, run_id, metrics, media
        self._parameters = StoreNames()
        stored = client.get_run(run_id).data
        self._sent_tag = sent_tag(tracker_run_id)
        self._sent = Sent(stored.tags.get(self._sent_tag))
        scheme = urlparse(client.tracking_uri).scheme
        are_paths = scheme == "file" or len(scheme) < 2  # none, or a drive's letter
        self._metrics.use_store(are_paths, stored.metrics)
        self._parameters.use_store(are_paths, stored.params)
        self._old_images: dict[tuple[str, int], list[str]] | None = None
        self._step = -1
        self._seen: Counter[str] = Counter()

    def log_config(self, config: dict[str, Any]) -> None:
        """Log the config as parameters. MLflow cannot change one, so a new value becomes a tag."""
        from mlflow.entities import Param

        if not config:
            return
        stored = self._client.get_run(self.run_id).data
        new = []
        for name, value in flat_config(config).items():
            key, text = self._parameters.of(name), writable(str(value)).replace("\0", r"\x00")
            if stored.params.get(key) != text and len(text) > _LONGEST_VALUE:
                logger.warning("MLflow gets the first %d characters of %r", _LONGEST_VALUE, name)
                text = text[:_LONGEST_VALUE]
            tag = shortened(f"config.{key.replace('/', '_')}", _LONGEST_NAME)
            if key not in stored.params:
                new.append(Param(key, text))
            elif text != stored.tags.get(tag, stored.params[key]):
                logger.warning("MLflow keeps its parameter %r; the tag %r has the new", key, tag)
                self._client.set_tag(self.run_id, tag, text)
        for batch in _batches(new, _MOST_PARAMETERS_PER_CALL):
            self._client.log_batch(self.run_id, params=batch)

    def log_points(self, points: list[Point]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [
            Metric(self._metrics.of(name), number, int(point.time * 1000), int(point.x))
            for point in points
            for name, number in self._sent.new_in(point, point.numbers).items()
        ]
        # The last batch carries the tag that tells a resumed run what has been sent.
        *earlier, last = [*_batches(metrics, _MOST_METRICS_PER_CALL)] or [[]]
        for batch in earlier:
            self._client.log_batch(self.run_id, batch)
        for point in points:
            self._sent.add(point)
        if last:
            self._client.log_batch(
                self.run_id, last, tags=[RunTag(self._sent_tag, self._sent.note())]
            )
        for point in points:
            for name, value in point.media.items():
                self._log_media(self._media.of(name), value, point)

    def log_outcome(self, outcome: Outcome) -> None:
        """Log the outcome as tags, since MLflow has no status for a run that has diverged."""
        for name, text in outcome._asdict().items():
            self._client.set_tag(self.run_id, f"stepsignal.{name}", writable(text)[:_LONGEST_VALUE])

    def _log_media(self, name: str, value: Image | Histogram | Text, point: Point) -> None:
        """Log a file that is named by its step, so that a step which is redone replaces it."""
        if point.step != self._step:
            self._step, self._seen = point.step, Counter()
        self._seen[name] += 1
        number = f"_{self._seen[name]}" if self._seen[name] > 1 else ""
        path = f"{name}/step_{point.step:09d}{number}"
        if isinstance(value, Histogram):
            bins = {"counts": value.counts.tolist(), "edges": value.edges.tolist()}
            self._client.log_dict(self.run_id, bins, f"histograms/{path}.json")
        elif not isinstance(value, Image):
            self._client.log_text(self.run_id, writable(value), f"texts/{path}.txt")
        elif max(value.pixels.shape[:2]) >= _THUMBNAIL_SIDE * min(value.pixels.shape[:2]):
            # MLflow would fail to make its thumbnail.
            self._client.log_image(self.run_id, value.pixels, f"strips/{path}.png")
        else:
            self._log_image(name, value.pixels, point)

    def _log_image(self, name: str, pixels: Any, point: Point) -> None:
        """Log an image, over the one that an earlier attempt logged at this x if there is one.

        MLflow names these files at random, so the earlier ones have to be looked up.
        """
        if self._old_images is None:
            self._old_images = {}
            for file in self._client.list_artifacts(self.run_id, "images"):
                found = re.fullmatch(r"images/(.+)[+%]step[+%](-?\d+)[+%].+\.png", file.path)
                if found:
                    self._old_images.setdefault((found[1], int(found[2])), []).append(file.path)
        old = self._old_images.get((name, int(point.x)))
        if not old:
            moment = {"step": int(point.x), "timestamp": int(point.time * 1000)}
            self._client.log_image(self.run_id, pixels, key=name, **moment)
            return
        path = old.pop(0)
        separator = "+" if "+" in path else "%"
        for file in (path, f"{path[: -len('.png')]}{separator}compressed.webp"):
            self._client.log_image(self.run_id, pixels, file)


def _folders_of(name: str) -> list[str]:
    return [name[: slash.start()] for slash in re.finditer("/", name)]


def _batches(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
