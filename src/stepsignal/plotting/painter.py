"""A process that draws pictures as PNGs. It ends by itself if its parent dies."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from typing import Any

from stepsignal.plotting.picture import Picture, draw, to_png


class Painter:
    def __enter__(self) -> Painter:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "ignore"},
            start_new_session=True,  # so that it outlives an interrupt, and draws the last steps
        )
        return self

    def __exit__(self, *details: object) -> None:
        # Loader workers that were forked meanwhile hold the pipe open, so closing it is not enough.
        self._process.kill()
        self._process.communicate()

    def paint(self, picture: Picture) -> bytes:
        pickle.dump(picture, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)  # type: ignore[no-any-return]


if __name__ == "__main__":
    import matplotlib.figure  # noqa: F401  (it loads while the first values are on their way)

    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(to_png(draw(pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
        sys.stdout.flush()
