"""What the result of `data.prepare` may hold."""

import pytest

from trainrelay.errors import RecipeError
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.load import load
from trainrelay.runs import lifecycle
from trainrelay.runs.pinned import prepared

# The code caps its own process, so a result that is not refused at once ends it.
CAPPED = """
    import resource, time
    import psutil

    def cap():
        memory = psutil.Process().memory_info().data + (200 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (memory, -1))
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5, -1))

    def grown(times, grow, value=0):
        for _ in range(times):
            value = grow(value)
        return value

    def circle():
        value = []
        value.append(value)
        return value

    def result():
        cap()
        return {}
"""


@pytest.mark.parametrize(
    ("expression", "limit"),
    [
        ("grown(40, lambda x: [x, x])", "repeat more than the limit of 10,000,000 values"),
        ("grown(40, lambda x: {'a': x, 'b': (x,)})", "repeat more than the limit"),
        ("['x' * 10**6] * 10**6", "larger than the limit of 1 GiB"),
        ("grown(100_000, lambda x: [x])", "deeper than the limit of 100 levels"),
        ("[low := grown(60, lambda x: [x]), grown(60, lambda x: [x], low)]", "deeper than"),
        ("circle()", "deeper than the limit"),
        ("{'n': -10**5000}", "longer than the limit of 1,000 digits"),
        ("{10**5000: 1}", "longer than the limit of 1,000 digits"),
    ],
)
def test_result_past_a_limit_is_refused_at_once(project, expression, limit):
    project.write("mine.py", CAPPED.format(expression))
    with pytest.raises(RecipeError, match=f"data.prepare: its result .*{limit}"):
        lifecycle.prepare_data(project.open("data.prepare.target=mine:result"))


def test_result_at_the_limits_is_stored_as_it_is(project):
    values = "[grown(99, lambda x: [x]), 10**1000 - 1, [[0] * 100] * 100]"
    project.write("mine.py", CAPPED.format(values))
    lifecycle.prepare_data(context := project.open("data.prepare.target=mine:result"))
    deep, number, table = context.stored("prepared")
    assert (str(deep).count("["), number, table) == (99, 10**1000 - 1, [[0] * 100] * 100)


def test_password_in_an_address_is_neither_stored_nor_shown(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    project.write("mine.py", "def listing(url): return {'db': {'url': url}}")
    prepare = "data.prepare={target: mine:listing, args: {url: 'db://me:${DB_PASSWORD}@host/shop'}}"
    with pytest.raises(RecipeError, match=r"a credential in \$data\.db\.url") as raised:
        project.train(prepare)
    stored = [file.read_bytes() for file in project.store.root.rglob("*") if file.is_file()]
    assert not any(b"hunter2" in each for each in [*stored, str(raised.value).encode()])


@pytest.fixture
def as_json(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "tok-93kd82-hunter2")
    monkeypatch.setenv("DB_PW", "postgres")
    loaded = load(project.recipe, ["data.prepare.target=a:b"])
    return lambda result: prepared.as_json(Builder(loaded, loaded.stages[0]), result)


@pytest.mark.parametrize(
    "result",
    [
        {"files": ["a.png", ["https://me:hunter2@host/b.png", 1]]},
        {"https://me:hunter2@host/b.png": 1},
        {"url": "https://host/f?expires=1&sig=hunter2"},
        {"url": "jdbc:sqlserver://host;password=hunter2"},
        {"dsn": "host=db password=hunter2"},
        {"headers": ["Bearer tok-93kd82-hunter2"]},
        {"host": "db", "password": "hunter2"},
        {"api_key": "sk-hunter2-from-a-file"},
        [{"password": "postgres"}],
    ],
)
def test_credential_is_refused(as_json, result):
    with pytest.raises(RecipeError, match="has a credential") as raised:
        as_json(result)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "result",
    [
        {"vocabulary": {"password": 3, "token": 4, "postgres": 5}, "classes": ["postgres"]},
        {"intents": {"password": "account_help"}, "eos_token": "endoftext1"},
        {"rows": [{"user": "ann", "token": "covid-2019", "url": "https://host/a?page=2"}]},
        {"files": ["logs/auth=google/a.parquet", "s3://logs/pass=second/day=1/a.parquet"]},
        {"url": "postgresql://me@db/shop", "cache_key": "9f86d081884c7d659a2feaa0c55ad015"},
    ],
)
def test_data_that_only_resembles_a_credential_is_kept_unchanged(as_json, result):
    assert as_json(result) == result
