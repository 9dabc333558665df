"""`tqdm.pandas` gives the results of pandas' own methods, and counts each call."""

import io

import pytest

from unhang.compat import tqdm

pandas = pytest.importorskip("pandas", reason="`make test-frameworks` installs it")
TABLE = pandas.DataFrame({"group": [1, 1, 2, 2, 2], "value": [1.0, 2.0, 3.0, 4.0, 5.0]})


@pytest.mark.parametrize(
    ("data", "method", "function", "keywords", "count"),
    [
        (TABLE.value, "apply", lambda value, by: value * by, {"by": 2}, "5/5"),
        (TABLE.value, "map", str, {}, "5/5"),
        (TABLE, "apply", sum, {}, "2/2"),
        (TABLE, "apply", sum, {"axis": "columns"}, "5/5"),
        (TABLE, "map", abs, {}, "10/10"),
        (TABLE.groupby("group")[["value"]], "apply", len, {}, "2/2"),
        (TABLE.groupby("group").value, "aggregate", len, {}, "2/2"),
        (TABLE.groupby("group").value, "transform", lambda part: part - 1, {}, "2/2"),
        (TABLE.value.rolling(2), "apply", max, {"raw": True}, "4it"),
        (TABLE.value.expanding(), "apply", max, {"raw": True}, "5it"),
    ],
)
def test_each_twin(data, method, function, keywords, count):
    log = io.StringIO()
    tqdm.pandas(desc="rows", file=log)
    result = getattr(data, f"progress_{method}")(function, **keywords)
    assert result.equals(getattr(data, method)(function, **keywords))
    assert log.getvalue().startswith("rows: ") and f" {count} [" in log.getvalue()
