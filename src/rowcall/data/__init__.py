"""Files to tensors and back.

A job opens a `dataset.DataSet`, turns each of its batches into tensors with a `mapping.ColumnMap`, and
hands the answers to a `writer.Writer`. `feeding.joint` mixes data sets, or any other iterables.

Nothing is imported here, so that `rowcall.joint` does not pay for pyarrow.
"""
