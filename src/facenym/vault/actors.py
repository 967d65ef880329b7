"""Who is acting. The audit log reads the actor from a context variable, so that no pipeline has to pass it."""

import getpass
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cache
from typing import Literal

type Interface = Literal["command", "library", "service"]


@dataclass(frozen=True)
class Actor:
    """`label` is the operating system's user name, or the label of the API key with the id `key`."""

    interface: Interface
    label: str
    key: str = ""


_current_actor = ContextVar[Actor]("facenym_actor")


@cache
def create_local_actor(interface: Interface) -> Actor:
    """Return the user of this process, acting through `interface`."""
    try:
        return Actor(interface, getpass.getuser().encode(errors="replace").decode())
    except OSError:  # a container may run under a user id that has no name
        return Actor(interface, "unknown")


def get_actor() -> Actor:
    """Return the actor of the current context: by default the user of this process, through the library."""
    return _current_actor.get(None) or create_local_actor("library")


def set_actor(actor: Actor) -> AbstractContextManager[object]:
    """Attribute the actions of the current context to `actor`; in a `with` statement, until its block ends."""
    return _current_actor.set(actor)


class ContextExecutor(ThreadPoolExecutor):
    """A thread pool whose tasks run in a copy of the submitter's context, and so under the same actor."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `function(*args, **kwargs)` in a copy of the current context."""
        context = copy_context()
        return super().submit(lambda: context.run(function, *args, **kwargs))
