"""Imports take seconds, so processes are forked from one that has done them."""

import multiprocessing

_preloaded = []


def forking_with(*modules):
    """A multiprocessing context. Python has one list of preloads, so each caller's are added to it."""
    _preloaded.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloaded)
    return context
