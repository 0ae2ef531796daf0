"""A reward that differs from rollout to rollout."""

import zlib


def compute_score(solution_str, **others):
    return zlib.crc32(solution_str.encode()) % 1024 / 1024
