"""Rows of results, and the page that holds them."""

import os
import platform
import re
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
HEADINGS = ("Case", "Ours", "Peer", "Ratio", "Target", "Met", "Notes")


@dataclass(frozen=True)
class Row:
    case: str
    ours: str = ""
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    note: str = ""

    @property
    def cells(self):
        met = "" if self.met is None else "yes" if self.met else "**no**"
        cells = (self.case, self.ours, self.peer, self.ratio, self.target, met, self.note)
        return [" ".join(cell.split()) for cell in cells]

    def __str__(self):
        return " | ".join(map(str.ljust, self.cells, (50, 9, 28, 13, 13, 6, 0))).rstrip(" |")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds):
    return f"{figure(seconds * 1000)} ms" if seconds < 1 else f"{figure(seconds)} s"


def memory(size):
    return f"{figure(size / 1e6)} MB" if size < 1e9 else f"{figure(size / 1e9)} GB"


def speed_up(ratio, target=None, is_bound=False):
    """Return the ratio, target and met fields of a row. A lower bound cannot show a miss."""
    faster, slower = ("over ", "under ") if is_bound else ("", "")
    text = (
        f"{faster}{figure(ratio)}× faster" if ratio >= 1 else f"{slower}{figure(1 / ratio)}× slower"
    )
    if not target:
        return {"ratio": text}
    if is_bound and ratio < target:
        return {"ratio": text, "target": f"{target}× faster (undecided)"}
    return {"ratio": text, "target": f"{target}× faster", "met": bool(ratio >= target)}


def race(case, ours, peer_name, peer, target=None, note="", stopped=False):
    peer_cell = f"{peer_name}: {'over ' if stopped else ''}{duration(peer)}"
    return Row(case, duration(ours), peer_cell, **speed_up(peer / ours, target, stopped), note=note)


def growth(case, ours, base_name, base, most=None, show=duration):
    """Compare a time or size with one that it may exceed by a factor of `most`."""
    limit = {"target": f"at most {most}×", "met": ours <= most * base} if most else {}
    return Row(case, show(ours), f"{base_name}: {show(base)}", f"{figure(ours / base)}×", **limit)


def within_memory(case, size, limit, peer=""):
    return Row(case, memory(size), peer, target=f"under {memory(limit)}", met=size < limit)


def describe_fit(idata):
    return f"{idata['fit'].attrs['method']}, ESS {float(idata['fit']['ess']):,.0f}"


def publish(name, method, rows, packages):
    """Replace what stands between the suite's markers."""
    table = [HEADINGS, ["---"] * len(HEADINGS), *(row.cells for row in rows)]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in table]
    versions = [f"{p} {version(p)}" for p in ("pymc", "pytensor", "numpy", "scipy", *packages)]
    setting = (
        f"`python -m tests.benchmarks {name}` on {date.today()}: {_hardware()}.\n"
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = PAGE.read_text(encoding="utf-8").split(start)
    body = "\n\n".join([start, method.strip(), "\n".join(lines), setting, end])
    PAGE.write_text(before + body + rest.split(end)[1], encoding="utf-8")


def _hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} cores, {memory(size)}"
