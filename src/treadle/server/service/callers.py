"""Who is asking, what they may do, and where their threads are stored.

Owners choose thread ids without knowing of each other, and a saver has one space of ids. So an id that an
owner chooses is stored under a key that begins with the owner's name. Only callers know the short id: tables,
savers and nodes all use the key. Ids that the server makes up cannot clash, and are their own keys.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args
from urllib.parse import quote

from treadle.errors import ConfigError, did_you_mean
from treadle.server.service.errors import ForbiddenError

Grant: TypeAlias = Literal["read", "write", "steer", "release"]
"""What a caller may do beyond an end user.

`read`: see the whole state, and the text of errors.
`write`: write any message and any key of the state, also past its reducer.
`steer`: choose which node or graph runs next, and replace the graph's `interrupt_before` and `_after`.
`release`: go on past the graph's `interrupt_before` and `_after`. It comes with `steer`.
"""

GRANTS: tuple[Grant, ...] = get_args(Grant)

NOBODY = ""
"""The owner of the operator's threads, and of those that other programs wrote."""


@dataclass(frozen=True, slots=True)
class Caller:
    """An owner, who with no grants is an end user."""

    owner: str
    grants: Collection[Grant] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.owner, str):
            raise ConfigError(f"An owner's id is text, not {type(self.owner).__name__}.")
        given = {self.grants} if isinstance(self.grants, str) else set(self.grants)
        for unknown in given.difference(GRANTS):
            raise ConfigError(f"There is no grant {unknown!r}. {did_you_mean(unknown, GRANTS)}")
        object.__setattr__(self, "grants", tuple(grant for grant in GRANTS if grant in given))

    def may(self, grant: Grant) -> bool:
        """Whether the caller has this grant. `steer` includes `release`."""
        return grant in self.grants or (grant == "release" and "steer" in self.grants)

    def require(self, grant: Grant, action: str) -> None:
        """Raise ForbiddenError, naming the action, unless the caller has this grant."""
        if not self.may(grant):
            raise ForbiddenError(f"An end user may not {action}. That takes the auth hook's grant {grant!r}.")

    def owns(self, owner: str) -> bool:
        """Whether this caller may see what that owner has."""
        return self.owner in (NOBODY, owner)

    def key_of(self, thread_id: str) -> str:
        """Where a thread is stored whose id this caller chose."""
        return thread_id if self.owner == NOBODY else f"{key_prefix(self.owner)}:{thread_id}"

    def id_of(self, key: str) -> str:
        """What this caller calls a stored thread."""
        return key.removeprefix(self.key_of(""))


OPERATOR = Caller(NOBODY, GRANTS)
"""Every client of a server that has no auth hook. It sees every owner's threads, under their keys."""


def key_prefix(owner: str) -> str:
    """It holds no colon, plus sign or slash, and nothing that a client would have to escape in a URL."""
    return "@" + quote(owner, safe="@").replace("%", "=")
