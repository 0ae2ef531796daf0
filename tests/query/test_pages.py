"""No flipped bit of a page gets past the checks and changes a value."""

import io

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from routelake.query import pages

ROWS = 300


def table():
    """Each kind of column of a token file, compressible and not, with NULLs and without."""
    random, row = np.random.default_rng(0), np.arange(ROWS)
    gaps = (row % 100 == 99) | ((row > 20) & (row < 60))
    columns = {
        "segment_row": pa.array(row // 100 * 100, pa.int32()),
        "position": pa.array(row % 100 + 2, pa.int32()),
        "token_id": pa.array(row % 7, pa.int32()),
        "logprob": pa.nulls(ROWS, pa.float32()),
        "policy_version": pa.array(row // 200, mask=row == 7),
        "word": pa.array(random.integers(2**63, size=ROWS), mask=row == 5),
        "small_word": pa.array(row % 5, mask=gaps),
    }
    fields = [pa.field(name, each.type, name not in ("segment_row", "position")) for name, each in columns.items()]
    return pa.table(columns, pa.schema(fields))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("page_rows", [ROWS, 160])
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path, version, page_rows):
    sink = io.BytesIO()
    pq.write_table(
        table(),
        sink,
        compression="zstd",
        write_page_checksum=True,
        data_page_version=version,
        max_rows_per_page=page_rows,
        use_dictionary=["segment_row", "policy_version"],
        column_encoding={"position": "DELTA_BINARY_PACKED"},
        write_statistics=["segment_row", "position"],
    )
    whole, connection = sink.getvalue(), duckdb.connect(config={"autoinstall_known_extensions": False})
    group = pq.read_metadata(sink).row_group(0)
    for number, field in enumerate(table().schema):
        chunk, values = group.column(number), table()[number].to_pylist()
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        assert pages.is_intact(whole, start, chunk, field.nullable)
        offsets = range(start, start + chunk.total_compressed_size)
        for offset in offsets[:400]:
            for bit in range(8):
                damaged = bytearray(whole)
                damaged[offset] ^= 1 << bit
                if not pages.is_intact(bytes(damaged), start, chunk, field.nullable):
                    continue
                (path := tmp_path / f"{offset}-{bit}.parquet").write_bytes(damaged)
                read = connection.read_parquet(str(path)).select(field.name)
                assert [value for (value,) in read.fetchall()] == values, (field.name, offset - start, bit)
                for bound in () if field.nullable else (min(values), max(values)):  # by the page's statistics
                    assert len(read.filter(f"{field.name} = {bound}").fetchall()) == values.count(bound)
