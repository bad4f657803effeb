"""Lower the lag while engines and learner diverge (`staleness.max_kl`). It has no I/O or clock."""

CALM_STEPS = 5


class LagController:
    """Sets the working lag: how many steps ahead of training the ledger admits new groups."""

    def __init__(self, max_lag: int, max_kl: float) -> None:
        self._max_lag, self._max_kl = max_lag, max_kl
        self._calm_steps = 0

    def next_lag(self, lag: int, batch_lag: int, kl: float) -> int:
        """The working lag after a step with this `kl`, whose oldest token had `batch_lag`.

        Groups from before a cut go on arriving. So it cuts to below the lag that was too much, and
        not by one for each such step. After some calm steps it rises by one.
        """
        self._calm_steps = self._calm_steps + 1 if kl <= self._max_kl / 2 else 0
        if not kl <= self._max_kl:  # also if it is not a number
            return min(lag, max(0, batch_lag - 1))
        if self._calm_steps == CALM_STEPS:
            self._calm_steps = 0
            return min(lag + 1, self._max_lag)
        return lag
