"""A pytest plugin that shares the tests out among xdist's workers, a batch at a time.

A batch is a file, or several files that share something costly: a browser, a fleet, or the SDKs' imports.
Long batches go first, since one that started late would leave the other workers idle at the end.
"""

import re
from functools import cache

import pytest
from xdist.scheduler import LoadScopeScheduling

# A test belongs to the first of these that its id matches, and they start in this order.
BATCHES = [
    r"test_docs\.py",
    r"server/inspector/(?!.*(with_a_worker|on_postgres))",
    r"fleet/",
    r"(agents/test_on_providers|langchain/|models/)",
    r"reliability/",
    r"clients/",
    r"server/inspector/",
    r"typing_checks/",
    r"storage/test_growth\.py",
    r"tools/test_one_execution\.py",
]


@cache
def _place(test_id):
    matching = (place for place, batch in enumerate(BATCHES) if re.match(f"tests/{batch}", test_id))
    return next(matching, len(BATCHES))


class _InBatches(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        place = _place(nodeid)
        return BATCHES[place] if place < len(BATCHES) else nodeid.partition("::")[0]


def pytest_xdist_make_scheduler(config, log):
    return _InBatches(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _place(item.nodeid))
