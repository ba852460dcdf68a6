"""The one flag that every step reads, and that anything in the process may raise."""


class _Attention:
    def __init__(self) -> None:
        #: While this is true, every tracker leaves its fast path, so that its layers get a turn.
        self.is_requested = False


ATTENTION = _Attention()
