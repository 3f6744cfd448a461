"""Many servers and workers that share one PostgreSQL database, with DBOS as their queue."""

from treadle.errors import import_extra

import_extra("dbos", "workers")
