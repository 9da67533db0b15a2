import pytest

from trainrelay.errors import RecipeError
from trainrelay.recipe.credentials import mask_credentials


@pytest.mark.parametrize(
    ("key", "value", "secret"),
    [
        ("password", "swordfish", "swordfish"),
        ("db_pw", "123456", "123456"),
        ("token", "hf_abcdef123", "hf_abcdef123"),
        ("api_key", "top-secret-key", "top-secret-key"),
        ("password", "'${DB_PASSWORD:-swordfish}'", "swordfish"),
        ("url", "postgresql://me:swordfish@db/rows", "swordfish"),
        ("url", "https://host/rows.csv?sv=1&sig=c2lnbmVk", "c2lnbmVk"),
        ("dsn", "host=db password=swordfish", "swordfish"),
        ("headers", "{Authorization: Bearer abc123def}", "abc123def"),
        ("anything", "tok-9f2c4e7a1b", "tok-9f2c4e7a1b"),
    ],
)
def test_a_written_credential_is_refused_and_not_repeated(loaded, monkeypatch, key, value, secret):
    monkeypatch.setenv("MY_TOKEN", "tok-9f2c4e7a1b")
    in_a_file = f"objective:\n  args:\n    {key}: {value}\n"
    for given, place in [
        ((in_a_file,), r"\.yaml:\d+"),
        (("", f"objective.args.{key}={value}"), "override .*"),
    ]:
        with pytest.raises(
            RecipeError, match=rf"{place}: objective\.args\.{key}.* a cred"
        ) as error:
            loaded(*given)
        assert secret not in str(error.value)


@pytest.mark.parametrize(
    "argument",
    [
        "password=${DB_PASSWORD}",
        "password=${DB_PASSWORD:-}",
        "url=postgresql://me:${DB_PASSWORD}@db/rows",
        "url=https://host/rows.csv?token=${DB_PASSWORD}&key=name",
        "url=ssh://git@host/rows.git",
        "auth=Bearer ${DB_PASSWORD}",
        "auth=kerberos",
        "token=true",
        "token=$data.token",
        "pad_token=<pad>",
        "trigger_token=sks",
        "answer_token=### Answer:",
        "credentials=service-account.json",
        "password_file=secrets/db",
        "key=layer4.0.conv1.weight",
        "label_key=category_id",
        "max_tokens=1000000",
        "first_pass=greedy",
        "pw_act=relu",
        "vocabulary={password: 4021, secret: 4022}",
        "name=postgres",
    ],
)
def test_a_variable_or_a_setting_is_no_credential(loaded, monkeypatch, argument):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    source = loaded("", f"model.args.{argument}")
    assert argument.partition("=")[0] in source.recipe.model.args


def test_a_credential_that_was_stored_before_does_not_ship():
    written = {"data": {"val": {"args": {"password": "swordfish", "user": "me"}}}}
    assert mask_credentials(written) == {
        "data": {"val": {"args": {"password": "***", "user": "me"}}}
    }
