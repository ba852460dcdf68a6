"""The one flag that every step reads. process/shutdown.py raises it while a signal waits."""


class _Attention:
    def __init__(self) -> None:
        #: While this is true, every tracker leaves its fast path, so that its layers get a turn.
        self.is_requested = False


ATTENTION = _Attention()
