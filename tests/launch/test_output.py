import io
from contextlib import redirect_stdout

from hypothesis import given
from hypothesis import strategies as st

from rowdeal.launch.output import Output

LINES = st.lists(st.text("aé字 [", min_size=1), max_size=5)


@given(LINES, LINES, st.integers(1, 9))
def test_lines_stay_whole_however_the_ranks_bytes_interleave(first, second, size):
    streams = ["\n".join(lines).encode() for lines in (first, second)]
    output = Output()
    with redirect_stdout(io.StringIO()) as shown:
        for start in range(0, max(map(len, streams)), size):
            for rank, data in enumerate(streams):
                output.feed(rank, "stdout", data[start : start + size])
        output.finish()
    lines = shown.getvalue().splitlines()
    for rank, expected in enumerate((first, second)):
        assert [line[9:] for line in lines if line.startswith(f"[rank {rank}] ")] == expected
