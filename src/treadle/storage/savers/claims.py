"""Judging whether another saver's lease has lapsed, without trusting the clock.

A lease ends at a time of day, and the time of day jumps: someone sets the clock, or a laptop wakes. After
a jump forward every lease looks lapsed though its holder is well, as it also does after the database was
away. After a jump back, a dead holder's lease looks good for hours. So the time of day only raises the
question. What settles it is watching whether the holder still renews the lease.
"""

import os
from math import ceil
from time import monotonic
from typing import NamedTuple

LEASE_SECONDS = 4.0

_BEATS_PER_LEASE = 5
_LONGEST_BEAT = 0.5
_BEATS_TO_MISS = 2
_MOST_TENTHS = 0xFFFFF


def beat_seconds(lease_seconds: float) -> float:
    """How often a holder renews. It does so often for a long lease too, so that a rival's watch is short."""
    return min(lease_seconds / _BEATS_PER_LEASE, _LONGEST_BEAT)


def new_holder_name(lease_seconds: float) -> str:
    """Ten random hex digits, an "s", and the length of this holder's leases in tenths of a second."""
    return f"{os.urandom(5).hex()}s{ceil(min(lease_seconds * 10, _MOST_TENTHS)):05x}"


class Claim(NamedTuple):
    """Another saver's hold on a thread, as the database has it."""

    holder: str
    expires_at: object
    """It changes at each renewal."""
    is_overdue: bool
    """By the database's clock."""

    @property
    def lease_seconds(self) -> float | None:
        """None if the holder's name does not tell, as those of earlier versions do not."""
        tenths = int(self.holder[11:], 16) if len(self.holder) == 16 and self.holder[10] == "s" else 0
        return tenths / 10 if 0 < tenths < _MOST_TENTHS else None


class Watch:
    """How long one claim has been seen to go without renewal."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._beat = beat_seconds(claim.lease_seconds or LEASE_SECONDS)
        self._looked_at = monotonic()
        self._silence = 0.0
        self.pause = self._beat / 8
        """How long to wait between looks."""

    def is_of(self, claim: Claim) -> bool:
        return claim[:2] == self._claim[:2]

    def has_lapsed(self, claim: Claim) -> bool:
        """Count one more look at the unchanged claim."""
        now = monotonic()
        # In a long gap the whole machine may have slept, or the database been away, so it counts for little.
        self._silence += min(now - self._looked_at, self._beat / 2)
        self._looked_at = now
        needed = _BEATS_TO_MISS * self._beat if claim.is_overdue else claim.lease_seconds
        return needed is not None and self._silence >= needed
