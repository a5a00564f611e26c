"""The ways to run requests on one version of a model."""
