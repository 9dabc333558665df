"""Lets threads share a Hugging Face fast tokenizer, wherever they keep it.

A call stores its padding and truncation in the tokenizer and then encodes, so another thread's call
can change them in between. Here calls with the same options run side by side, and any other waits
until they are done.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from unhang._patches import apply, table

_TEXTS = ("text", "text_pair", "batch_text_or_text_pairs")


class _Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._stored: object = None  # the options of the calls inside, once one has stored them
        self._waiting: dict[int, object] = {}

    def _admits(self, options: object) -> bool:
        """Calls join those inside only while no other kind waits, which would starve."""
        return not self._inside or all(
            it == options for it in (self._stored, *self._waiting.values())
        )

    def run(self, options: object, call: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        if thread in self._inside:
            return call()
        stored = None
        try:
            with self._changed:
                self._waiting[thread] = options
                self._changed.wait_for(lambda: self._admits(options))
                del self._waiting[thread]
                if options != self._stored:
                    self._stored = None
                self._inside.add(thread)
            result = call()
            stored = options
            return result
        finally:
            with self._changed:
                self._waiting.pop(thread, None)
                if thread in self._inside:
                    self._inside.remove(thread)
                    self._stored = stored
                self._changed.notify_all()


# By the id of the native tokenizer, which shallow copies share.
_gates: dict[int, _Gate] = {}
os.register_at_fork(after_in_child=_gates.clear)


def _gated(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (native := vars(self).get("_tokenizer")) is None:
            return method(self, *args, **kwargs)
        if (gate := _gates.get(id(native))) is None:
            gate = _gates.setdefault(id(native), _Gate())
        options: object = object()  # equal to no other, so such a call runs alone
        if len(args) < 2 and kwargs.get("text_target") is None:
            named = {name: repr(value) for name, value in kwargs.items() if name not in _TEXTS}
            options = (method, id(self), named)
        return gate.run(options, functools.partial(method, self, *args, **kwargs))

    return call


def make_thread_safe() -> None:
    for patch in (table.TOKENIZER_CALL, table.TOKENIZER_ENCODE, table.OLD_TOKENIZER_ENCODE):
        apply.wrap(patch, _gated)
