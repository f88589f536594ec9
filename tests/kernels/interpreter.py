"""Spare Triton's interpreter half of its work, none of which changes a result."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_needless_work():
    # It computes overflow checks, but only asserts them when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language again at each call of a device function. What it patches
    # depends on the function's module, and lasts until the launch ends.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_unpatched(*arguments, **settings):
        scopes.clear()
        return launch(*arguments, **settings)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched
