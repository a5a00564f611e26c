"""Rows as plain JSON: rowcall's records, and the forms of TensorFlow Serving and MLflow."""
