"""Triton's interpreter patches the language again for each call of a device function, which takes most of its time."""

from triton.runtime import interpreter

_patch_language, _patched_modules = interpreter._patch_lang, set()


def _patch_language_once(function):
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return interpreter._LangPatchScope()


def install():
    """The language then stays patched, so this process can no longer compile a kernel."""
    interpreter._patch_lang = _patch_language_once
