"""A progress bar that appears only once a fit has proved long."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars

from pymc_laplace.inference.samplers.sample import Progress

_PATIENCE_SECONDS = 1.0


@contextmanager
def progress_bar(enabled: bool) -> Iterator[Progress]:
    """Yield a function that takes the present stage and the share of it that is done."""
    started = time.perf_counter()
    bar = bars.Progress(
        "{task.description}",
        bars.BarColumn(),
        bars.TimeElapsedColumn(),
        "left in this stage:",
        bars.TimeRemainingColumn(),
        transient=True,
    )
    task = bar.add_task("", total=1)

    def report(stage: str, share: float) -> None:
        if enabled and time.perf_counter() - started > _PATIENCE_SECONDS:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage)  # for its own pace
                bar.tasks[0].start_time = bar.get_time() - (time.perf_counter() - started)
            bar.update(task, completed=share)
            bar.start()

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()
