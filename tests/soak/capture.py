"""What a server under soak has captured: each request's answer must be that of the version it names."""

import numpy as np
import pyarrow.parquet as pq

SHARE, SIZE = 0.2, 4 << 20  # a long soak fills it


def check_capture(folder, versions):
    """Returns the number of requests. Those to "m" have one version, whose file is swapped."""
    files, checked = sorted(folder.rglob("*.parquet")), 0
    assert sum(file.stat().st_size for file in files) <= SIZE
    for file in files:
        table = pq.read_table(file)
        ids, columns = table["request_id"].to_numpy(), {n: table[n].to_numpy() for n in table.column_names}
        for rows in np.split(np.arange(len(ids)), np.flatnonzero(ids[1:] != ids[:-1]) + 1):
            inputs = {name: np.stack(columns[name][rows]) for name in ("x", "kind")}
            outputs = {name: np.stack(columns[f"served_{name}"][rows]) for name in ("y", "stamp")}
            allowed = versions.history if file.parts[-3] == "m" else columns["model_version"][rows[:1]]
            versions.check(allowed, inputs, outputs)
            checked += 1
    return checked
