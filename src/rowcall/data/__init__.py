"""Files to tensors and back.

A job opens a `dataset.DataSet`, turns each batch into tensors with a `columns.mapping.ColumnMap`, and
gives the outputs to an `output.writer.OutputWriter`. `formats` lists the file formats.

Nothing is imported here, so that `rowcall.joint` does not pay for pyarrow.
"""
