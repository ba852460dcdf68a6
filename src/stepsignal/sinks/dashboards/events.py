"""Makes TensorBoard's events, and reads them back. Importing this file imports TensorBoard."""

from __future__ import annotations

import json
import os
import re
import struct
import time
from typing import Any, Callable, Iterator

from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from stepsignal.rows.media import Histogram, Image
from stepsignal.sinks.dashboards.names import writable
from stepsignal.sinks.dashboards.points import Point
from stepsignal.support.config import flat_config


def of_point(point: Point, tag_of: Callable[[str], str]) -> Any:
    event = Event(step=point.x, wall_time=point.time)
    for name, number in point.numbers.items():
        event.summary.value.add(tag=tag_of(name), simple_value=number)
    for name, media in point.media.items():
        value = event.summary.value.add(tag=tag_of(name))
        if isinstance(media, Image):
            value.image.height, value.image.width, value.image.colorspace = media.pixels.shape
            value.image.encoded_image_string = media.png()
        elif isinstance(media, Histogram):
            _fill_histogram(value.histo, media.counts.tolist(), media.edges.tolist())
        else:
            _fill_text(value, media)
    return event


def of_config(config: dict[str, Any], x: int) -> Any:
    """Return an event with the config as hyperparameters and as text.

    The text is there because the hparams table only ever shows a folder's first config.
    """
    hparams = {writable(key): _hparam(value) for key, value in flat_config(config).items()}
    event = Event(step=x, wall_time=time.time())
    event.summary.MergeFromString(hparams_pb(hparams).SerializeToString())
    text = json.dumps(config, indent=2, ensure_ascii=False)
    _fill_text(event.summary.value.add(tag="config/text_summary"), text)
    return event


def event_files(directory: str) -> list[str]:
    names = sorted(tf.io.gfile.listdir(directory)) if tf.io.gfile.isdir(directory) else []
    return [os.path.join(directory, name) for name in names if "tfevents" in name]


def newest_at(directory: str, x: int) -> tuple[list[Any], bool]:
    """Return the events at ``x``, and whether there are any later ones.

    Each tag's events come from the last file that has that tag.
    """
    by_tag: dict[str, list[Any]] = {}
    has_later = False
    for path in event_files(directory):
        in_file: dict[str, list[Any]] = {}
        for event in _read(path):
            if event.session_log.status == SessionLog.START:
                has_later = has_later and event.step > x + 1
                if event.step <= x:
                    by_tag, in_file = {}, {}
            elif event.step == x:
                for value in event.summary.value:
                    single = Event(step=x, wall_time=event.wall_time, summary={"value": [value]})
                    in_file.setdefault(value.tag, []).append(single)
            elif event.step > x:
                has_later = True
        by_tag.update(in_file)
    return [event for events in by_tag.values() for event in events], has_later


def _read(path: str) -> Iterator[Any]:
    """Yield a file's events, without checking their checksums.

    TensorBoard's own reader sums each byte in Python, which takes minutes for a long run.
    """
    with tf.io.gfile.GFile(path, "rb") as file:
        data = file.read()
    # A record has 8 bytes of length, 4 of checksum, the event, and 4 more of checksum.
    offset = 0
    while offset + 12 < len(data):
        start = offset + 12
        offset = start + struct.unpack_from("<Q", data, offset)[0] + 4
        if offset > len(data):  # the writer was killed in the middle of this record
            return
        yield Event.FromString(data[start : offset - 4])


def _hparam(value: Any) -> Any:
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return value
    return writable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _fill_histogram(histogram: Any, counts: list[float], edges: list[float]) -> None:
    histogram.min, histogram.max, histogram.num = edges[0], edges[-1], sum(counts)
    histogram.bucket_limit.extend(edges[1:])
    histogram.bucket.extend(counts)


def _fill_text(value: Any, text: str) -> None:
    """Store text in a summary value. It is indented, so that Markdown shows it as it is."""
    lines = re.sub(r"\r\n?", "\n", writable(text))
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(re.sub(r"(?m)^", "    ", lines).encode())
