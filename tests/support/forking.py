"""Imports take seconds, so processes are forked from one that has done them."""

import multiprocessing
import os
import runpy
import sys

_preloaded = []


def forking_with(*modules):
    """A multiprocessing context. Python has one list of preloads, so each caller's are added to it.

    Those that are named after the first process has started come too late, and each process imports them.
    """
    _preloaded.extend(module for module in modules if module not in _preloaded)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloaded)
    return context


def as_script(script, folder, env, output, errors):
    """A forked process's target, which does what `python script` would do in that folder."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in (1, output), (2, errors):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[:], sys.path[0] = [str(script)], str(script.parent)
    runpy.run_path(str(script), run_name="__main__")
