"""A real writer that also shows what the recorder appended."""

import numpy as np

from routelake.lake.format.packing import unpack


class SpyWriter:
    def __init__(self, writer):
        self.writer, self.run, self.flush = writer, writer.run, writer.flush
        self.reasons = {}  # request id to each segment's reason for its missing rows
        self.num_counts = 0

    def append(self, request_id, token_ids, rows, **options):
        assert (options["missing_reason"] is None) == rows.valid.all()
        experts = unpack(rows.words, self.run.shape)
        for (first, stop), counts in rows.counts.items():
            assert rows.valid[first:stop].all()
            for layer, expected in enumerate(counts):
                found = np.bincount(experts[first:stop, layer].ravel(), minlength=self.run.shape.num_experts)
                np.testing.assert_array_equal(found, expected)
            self.num_counts += 1
        self.writer.append(request_id, token_ids, rows, **options)
        self.reasons.setdefault(request_id, []).append(options["missing_reason"])
