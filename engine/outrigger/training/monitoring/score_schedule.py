"""The steps at which view matching is scored: early and often, since damage comes fast."""

import math

FIRST_STEP, SCORES_IN_A_RUN = 5, 10
LONGEST_GAP = 1000


class ScoreSchedule:
    """From a first step, at gaps that double up to `gap`, and at the run's last step."""

    def __init__(self, last: int) -> None:
        self.last = last
        self.gap = min(max(FIRST_STEP, last // SCORES_IN_A_RUN), LONGEST_GAP)
        self._first = min(FIRST_STEP, math.ceil(last / 3))

    def __contains__(self, step: int) -> bool:
        multiple, rest = divmod(step, self._first)
        doubles = step < self.gap and not rest and multiple.bit_count() == 1
        return doubles or step % self.gap == 0 or step == self.last
