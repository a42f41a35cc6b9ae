"""Learning-rate schedules."""

import math

from nmt_core.settings.training import Schedule

DECAY_FRACTION = 0.7  # of the budget, over which the trapezoid falls to zero


def get_lr_multiplier(schedule: Schedule, step: int, warmup: int, progress: float) -> float:
    """Return the fraction of the peak learning rate for update number `step`, counted from 1.

    Every `schedule` rises linearly for `warmup` updates. `progress` is the fraction of the budget
    that has been used, so a schedule that decays with it reaches zero just as the budget ends,
    whether that is in updates or in minutes.
    """
    warmup = max(warmup, 1)
    decay = {
        "trapezoid": min(1, (1 - progress) / DECAY_FRACTION),
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "inverse-sqrt": min(1, math.sqrt(warmup / step)),  # Vaswani et al. 2017, equation 3
        "constant": 1,
    }[schedule]
    return min(1, step / warmup) * decay
