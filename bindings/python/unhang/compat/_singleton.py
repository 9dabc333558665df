"""A singleton metaclass that racing threads, nested singletons and fork cannot deadlock."""

from __future__ import annotations

from typing import Any, ClassVar

from unhang._flow import once as _once


class SingletonMeta(type):
    """Gives each exact class one instance. A constructor that fails is tried again.

    Once the instance exists, a call with arguments raises AssertionError. Callers that raced with
    the construction could not know that, so they get the instance.
    """

    _instances: ClassVar[dict[type, Any]] = {}

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instances, construct = cls._instances, super().__call__

        def store() -> None:
            instances[cls] = construct(*args, **kwargs)

        if cls not in instances:
            _once.fill(cls.__qualname__, cls, lambda: cls in instances, store)
        elif args or kwargs:
            raise AssertionError(
                f"{cls.__name__} is a singleton and already has its instance, so these arguments "
                f"would be ignored; call {cls.__name__}() without any"
            )
        return instances[cls]
