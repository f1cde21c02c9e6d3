"""Copies what describes the GPU's work out of a trace, and nothing of the host: no environment, process or path.

python strip.py EXPORT.sqlite OUT.sqlite        of `nsys export --type sqlite`
python strip.py TRACE.json.gz OUT.json.gz       of the PyTorch profiler, recorded without stacks
"""

import gzip
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

STRING_COLUMNS = {
    "CUPTI_ACTIVITY_KIND_KERNEL": ("demangledName", "shortName", "mangledName"),
    "CUPTI_ACTIVITY_KIND_RUNTIME": ("nameId",),
    "CUPTI_ACTIVITY_KIND_MEMCPY": (),
    "CUPTI_ACTIVITY_KIND_MEMSET": (),
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": (),
    "CUDA_GRAPH_NODE_EVENTS": ("nameId",),
    "NVTX_EVENTS": ("textId",),
    "TARGET_INFO_GPU": (),
    "TARGET_INFO_CUDA_DEVICE": (),
    "StringIds": (),
}
"""Of each table that is kept."""
SERIAL_NUMBERS = {"TARGET_INFO_GPU": ("uuid", "busLocation")}
TORCH_KEYS = ("schemaVersion", "deviceProperties", "record_shapes", "traceEvents")


def strip_export(source, out):
    with closing(sqlite3.connect(out)) as database:
        database.execute("PRAGMA page_size = 1024")
        database.execute("ATTACH ? AS whole", (source,))
        used = []
        for table, statement in database.execute("SELECT name, sql FROM whole.sqlite_master").fetchall():
            if table in STRING_COLUMNS:
                database.execute(statement)
                database.execute(f"INSERT INTO main.{table} SELECT * FROM whole.{table}")
                used += [
                    f"SELECT {column} FROM main.{table} WHERE {column} NOT NULL" for column in STRING_COLUMNS[table]
                ]
                for column in SERIAL_NUMBERS.get(table, ()):
                    database.execute(f"UPDATE main.{table} SET {column} = ''")
        database.execute(f"DELETE FROM main.StringIds WHERE id NOT IN ({' UNION '.join(used)})")
        database.commit()
        database.execute("VACUUM")  # or the deleted strings stay in the file


def strip_torch(source, out):
    with gzip.open(source) as file:
        whole = json.load(file)
    kept = {key: whole[key] for key in TORCH_KEYS}
    kept["traceEvents"] = [event for event in kept["traceEvents"] if event["ph"] != "M"]
    Path(out).write_bytes(gzip.compress(json.dumps(kept).encode(), mtime=0))


if __name__ == "__main__":
    (strip_export if sys.argv[1].endswith(".sqlite") else strip_torch)(*sys.argv[1:])
