"""Make Triton's interpreter cheaper, in a process that never compiles a kernel."""

from types import SimpleNamespace


def patch_language_once():
    """The interpreter swaps Triton's built-ins anew for each launch and each device function.

    That takes longer than a tiny kernel's work, so here they are swapped once and left so.
    """
    from triton.runtime import interpreter

    patch, patched_for = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
