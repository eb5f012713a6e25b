"""The builders' terms and priors on the real data of `tests/benchmarks/studies.py`, against nutpie
on the same model and against R's point estimates. Our times include building the model; R's leave
out starting R and reading the data. Agreement with R is the largest gap between its estimate and
our posterior median, in posterior sd: of the coefficients, cutpoints and group sds or, for mgcv,
of the rows' probabilities. A mode is not a median and R has no priors, so the target is one sd.
A group sd that R puts on the boundary, at zero, is left out. nutpie is stopped at ten times our
time, kept between 4 s and 20 s.
"""

import json
import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import pymc_laplace as pml
from tests.benchmarks.report import Row, race
from tests.benchmarks.sampler import Cap, agreement, race_both
from tests.benchmarks.studies import STUDIES

PACKAGES = ("nutpie",)
CAP = Cap(multiple=10, least=4, most=20)


def fit_in_r(study):
    """Return what studies.R writes, or None if the package is not installed."""
    package, function, *arguments = study.peer
    probe = ["Rscript", "-e", f"library({package})"]
    if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
        return None
    formula = re.sub(r"s\((\w+)\)", r"s(\1, bs = 'cr')", study.formula)
    call = f"{function}({', '.join([formula, 'data = rows', *arguments])})"
    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "rows.csv"), Path(folder, "fit.json")
        study.rows().to_csv(rows, index=False)
        script = Path(__file__).with_name("studies.R")
        subprocess.run(["Rscript", script, rows, output, package, call], check=True)
        return json.loads(output.read_text())


def gap_from_r(study, fit, theirs):
    """Return the largest gap between R's estimates and our medians, in posterior sd."""
    if theirs["fitted"]:
        draws = pml.predict_proba(fit, study.rows(), return_draws=True).to_numpy()[..., 1]
        pairs = zip(theirs["fitted"], draws.reshape(-1, draws.shape[-1]).T, strict=True)
    else:
        posterior, ours = fit["posterior"], {}
        for name in {"beta", "cutpoints"} & set(posterior.data_vars):
            dim = posterior[name].dims[-1]
            for label in posterior[dim].to_numpy():
                in_r = re.sub(r"\[T\.(.*)\]", r"\1", label).replace("Intercept", "(Intercept)")
                ours[in_r] = posterior[name].sel({dim: label}).to_numpy()
        pairs = [*zip(theirs["estimates"], map(ours.__getitem__, theirs["names"]), strict=True)]
        names = [n for n in posterior.data_vars if n.endswith("_sd") and "centred" not in n]
        count = posterior.sizes["chain"] * posterior.sizes["draw"]
        sds = [sd for name in names for sd in posterior[name].to_numpy().reshape(count, -1).T]
        # The two order their factors differently.
        matched = zip(sorted(theirs["sds"]), sorted(sds, key=np.median), strict=True)
        pairs += [(estimate, draws) for estimate, draws in matched if estimate > 1e-3]
    return max(abs(estimate - np.median(draws)) / draws.std() for estimate, draws in pairs)


def compare(name, options):
    study = STUDIES[name]
    label = f"{name}: `{study.formula}`"
    ours, fit, nutpie = race_both(study.build, options, CAP)
    yield nutpie.row(label, ours, 10, agreement(fit, nutpie.reference))
    if not study.peer:
        return
    package, function = study.peer[:2]
    if (found := fit_in_r(study)) is None:
        yield Row(f"{name}: R", note=f"skipped: no Rscript with {package} on PATH")
        return
    peer = f"{package} {found['version']} `{function}`"
    target = 1 if function in ("glmer", "clmm") else None
    yield race(f"{name}: time", ours, peer, found["seconds"], target)
    gap = gap_from_r(study, fit, found)
    yield Row(f"{name}: agreement", f"{gap:.2f} sd", peer, target="under 1 sd", met=gap < 1)


def run(options):
    return options.each({name: partial(compare, name) for name in STUDIES})
