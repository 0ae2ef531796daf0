"""A reward that a test can work out from the tokens."""


def compute_score(solution_str, **others):
    return int(solution_str.split()[0][1:]) / 512
