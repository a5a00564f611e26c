"""scikit-learn's estimators and pipelines."""

from rowcall.errors import needs_extra

with needs_extra("sklearn", "A scikit-learn model"):
    import pandas  # noqa: F401
    import sklearn  # noqa: F401
    import skops  # noqa: F401
