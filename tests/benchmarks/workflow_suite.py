"""Log loss on a stratified, held-out 30% of each table; lower is better. Ours and NUTS (nutpie)
fit the builder's model, with its default prior, to the raw columns. scikit-learn's default
`LogisticRegression` gets standardised ones. The last row is `cross_val_score` of a default
`LaplaceClassifier`, five times ten folds of 500 rows of Pima, against twice the time of one nutpie
fit of those rows.
"""

from functools import partial

import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pymc_laplace as pml
from tests.benchmarks import measure
from tests.benchmarks.report import Row, race
from tests.benchmarks.sampler import default_fit, nuts, time_nuts
from tests.benchmarks.tables import labelled, load

PACKAGES = ("nutpie", "scikit-learn")
TOLERANCE = 0.005
TABLES = {
    "pima": ("MASS::Pima.te", "type"),
    "wells": ("carData::Wells", "switch"),
    "breast_cancer": ("sklearn::breast_cancer", "target"),
    "wine": ("sklearn::wine", "target"),
    "election": ("carData::BEPS", "vote"),
}


def held_out(name, options):
    X, y = labelled(*TABLES[name])
    X, X_new, y, y_new = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    model = (pml.softmax_model if y.max() > 1 else pml.logistic_model)(X, y)
    _, reference = measure.timed(lambda: nuts(model, options.size(1000, 100)))
    ours, theirs = (
        log_loss(y_new, pml.predict_proba(idata, X_new, model=model))
        for idata in (default_fit(model), reference)
    )
    point = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    yield Row(
        f"{name}, {len(X):,} × {X.shape[1]}, {y.max() + 1} classes",
        f"{ours:.4f}",
        f"NUTS: {theirs:.4f}",
        f"{ours / theirs:.3f}×",
        f"within {TOLERANCE}",
        abs(ours - theirs) < TOLERANCE,
        f"scikit-learn: {log_loss(y_new, point.predict_proba(X_new)):.4f}",
    )


def cross_validation(options):
    X = pd.concat([load("MASS::Pima.tr"), load("MASS::Pima.te")], ignore_index=True)[:500].copy()
    y = X.pop("type")
    folds = RepeatedStratifiedKFold(n_splits=10, n_repeats=options.size(5, 1), random_state=0)
    classifier = pml.LaplaceClassifier(random_state=0)
    ours, scores = options.time(
        lambda: cross_val_score(
            classifier, X, y, cv=folds, scoring="neg_log_loss", error_score="raise"
        ),
        budget=3,
    )
    theirs, _ = time_nuts(lambda: pml.logistic_model(X, y), options)
    note = f"log loss {-scores.mean():.4f}"
    yield race(f"{len(scores)} refits with predictions", ours, "two NUTS fits", 2 * theirs, 1, note)


def run(options):
    names = list(TABLES)[: None if options.only else options.size(None, 1)]
    cases = {name: partial(held_out, name) for name in names}
    return options.each(cases | {"cross_validation": cross_validation})
