"""Typed handles to Ray actors. A call names the unbound method, so mypy checks it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Self, cast, overload

import ray


@dataclass(frozen=True)
class Actor[Instance]:
    """A typed actor handle, used as in `actor.call(Dispatcher.stop_idle_groups, 2)`."""

    handle: Any
    task_name: str | None = None

    def with_task_name(self, name: str) -> Self:
        """Return a handle whose calls Ray's dashboard lists under `name`."""
        return replace(self, task_name=name)

    def submit[**P](
        self, method: Callable[Concatenate[Instance, P], object], *args: P.args, **kwargs: P.kwargs
    ) -> ray.ObjectRef:
        """Start the call without waiting for its result."""
        remote_method = getattr(self.handle, method.__name__)
        if self.task_name:
            remote_method = remote_method.options(name=self.task_name)
        return remote_method.remote(*args, **kwargs)

    @overload
    def call[**P, Result](
        self,
        method: Callable[Concatenate[Instance, P], Coroutine[Any, Any, Result]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result: ...

    @overload
    def call[**P, Result](
        self, method: Callable[Concatenate[Instance, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result: ...

    def call(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Call `method` on the actor, and wait for its result."""
        return ray.get(self.submit(method, *args, **kwargs))

    def kill(self) -> None:
        """Kill the actor's process."""
        ray.kill(self.handle)


def start_actor[**P, Instance](
    actor_class: Callable[P, Instance], options: dict[str, Any], *args: P.args, **kwargs: P.kwargs
) -> Actor[Instance]:
    """Start an actor. `options` are those of `ray.remote`; the rest go to the constructor."""
    remote_class: Any = ray.remote(cast(type, actor_class))
    return Actor(remote_class.options(**options).remote(*args, **kwargs))
