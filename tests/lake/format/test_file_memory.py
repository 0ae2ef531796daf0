from routelake.lake.format import file_memory

SIZE = 8 << 20


def marked(size, mark):
    """A view of a new buffer, as a token file is, and what its first byte was."""
    buffer = file_memory.allocate(size)
    found, memoryview(buffer)[0] = memoryview(buffer)[0], mark
    return memoryview(buffer[:10]), found


def test_memory_is_used_again_only_once_no_view_is_left():
    (held, _), (gone, _) = marked(SIZE, 1), marked(SIZE, 2)
    part = gone[:1]
    del gone
    other, found = marked(SIZE, 3)
    assert (held[0], part[0], found) == (1, 2, 0)
    del part
    assert marked(SIZE, 4)[1] == 2
    assert (held[0], other[0]) == (1, 3)


def test_memory_of_another_size_is_given_up():
    held, _ = marked(SIZE, 1)
    marked(SIZE, 2)
    assert marked(4 * SIZE, 3)[1] == 0
    assert marked(SIZE, 4)[1] == 0
    assert held[0] == 1


def test_all_goes_back_with_the_last_file():
    files = [marked(SIZE, 1), marked(SIZE, 2)]
    files.clear()
    assert marked(SIZE, 3)[1] == 0
