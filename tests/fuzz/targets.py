"""Each target takes any bytes, and raises only if rowcall is at fault. Beside it is what makes its seeds."""

from tests.fuzz import grpc_front, media, messages, settings, stored, streams, trees

TARGETS = {
    target.__name__: (target, seeds)
    for target, seeds in [
        (messages.http_request, messages.http_requests),
        (messages.json_tensor, messages.json_tensors),
        (messages.graphpipe_request, messages.graphpipe_requests),
        (messages.grpc_request, messages.grpc_requests),
        (messages.records_request, messages.records_requests),
        (messages.kept_fields, messages.records_requests),
        (messages.query_string, messages.query_strings),
        (grpc_front.large_grpc_request, messages.grpc_requests),
        (grpc_front.grpc_connection, grpc_front.grpc_connections),
        (messages.reply, messages.replies),
        (streams.compressed_body, streams.compressed_bodies),
        (streams.http_stream, streams.http_streams),
        (settings.config_pbtxt, settings.config_pbtxts),
        (settings.rowcall_toml, settings.rowcall_tomls),
        (media.image_file, media.image_files),
        (media.audio_file, media.audio_files),
        (media.form, media.forms),
        (media.rerank_request, media.rerank_requests),
        (stored.cache_entry, stored.cache_entries),
        (stored.cache_header, stored.cache_headers),
        (stored.csv_layout, stored.csv_files),
        (stored.csv_file, stored.csv_files),
        (stored.jsonl_file, stored.jsonl_files),
        (stored.parquet_file, stored.parquet_files),
        (stored.workbook_sheet, stored.workbook_sheets),
        (stored.numeral, stored.numerals),
        (trees.xgboost_file, trees.edits),
        (trees.lightgbm_file, trees.edits),
        (trees.catboost_file, trees.edits),
        (trees.tree_arrays, trees.tree_seeds),
    ]
}
