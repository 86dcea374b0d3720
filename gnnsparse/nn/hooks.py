"""PyG's hooks on the stages of message passing."""

from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle

type Hook = Callable[..., Any]
# By handle id: the stage, whether the hook runs before it, and the hook.
type HookRegistry = dict[int, tuple[str, bool, Hook]]


def define_register_method(stage: str, is_pre_hook: bool) -> Callable[[Any, Hook], RemovableHandle]:
    def register_hook(self: Any, hook: Hook) -> RemovableHandle:
        handle = RemovableHandle(self._stage_hooks)
        self._stage_hooks[handle.id] = stage, is_pre_hook, hook
        return handle

    signature = "hook(module, inputs)" if is_pre_hook else "hook(module, inputs, output)"
    register_hook.__doc__ = f"""Register a hook that runs {"before" if is_pre_hook else "after"} ``{stage}``.

    Args:
        hook: Called as ``{signature}``, with the keyword arguments in ``inputs[-1]``. A result other than None
            replaces the {"inputs" if is_pre_hook else "output"}.

    Returns:
        A handle whose ``remove()`` method removes the hook.
    """
    return register_hook


def run_with_hooks(module: Any, stage: str, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Return ``function(*inputs)``, with the module's hooks for ``stage`` applied."""
    hooks = [(is_pre_hook, hook) for name, is_pre_hook, hook in module._stage_hooks.values() if name == stage]
    for is_pre_hook, hook in hooks:
        if is_pre_hook and (result := hook(module, inputs)) is not None:
            inputs = result if isinstance(result, tuple) else (result,)
    out = function(*inputs)
    for is_pre_hook, hook in hooks:
        if not is_pre_hook and (result := hook(module, inputs, out)) is not None:
            out = result
    return out
