import pytest

from trainrelay.secrets import is_secret, redacting, secret_variables, without_credentials


@pytest.mark.parametrize(
    ("name", "value", "text", "shown"),
    [
        ("HF_TOKEN", "hf_abcdef", "401 for hf_abcdef", "401 for ***"),
        ("AWS_SECRET_ACCESS_KEY", "abc/def+g", "?k=abc%2Fdef%2Bg abc/def+g", "?k=*** ***"),
        ("PGPASSWORD", "hunter22", "hunter22", "***"),
        ("STORE", "postgresql://me:p%40ssword@db/x", "tried p@ssword", "tried ***"),
        ("STORE", "postgresql://db/x?password=hunter22&a=b", "password=hunter22", "password=***"),
        ("DATA", "https://host/f?X-Amz-Signature=abcdef12", "got abcdef12", "got ***"),
        ("OTHER", "x", "at https://me:pw@host/a@b", "at https://host/a@b"),
        ("TOKENIZERS_PARALLELISM", "enabled", "enabled", "enabled"),
        ("DATA_FOLDER", "/data/images", "/data/images", "/data/images"),
        ("DSN", "host=db password=hunter22 user=me", "tried hunter22", "tried ***"),
        ("ODBC", "Server=db;Pwd=hunter22;Uid=me", "tried hunter22", "tried ***"),
        ("OTHER", "x", "data.train.args.password=abc", "data.train.args.password=***"),
        ("OTHER", "x", "404 at https://h/f?a=1&sig=abc%3D", "404 at https://h/f?a=1&sig=***"),
        ("OTHER", "x", "f(key=name, eos_token=</s>)", "f(key=name, eos_token=</s>)"),
        ("EOS_TOKEN", "<|endoftext|>", "<|endoftext|>", "<|endoftext|>"),
        ("PWD", "/somewhere/else", "/somewhere/else", "/somewhere/else"),
        ("USE_AUTH", "true", "true", "true"),
    ],
)
def test_secrets_are_masked_and_other_text_stays(monkeypatch, name, value, text, shown):
    monkeypatch.setenv(name, value)
    assert without_credentials(text) == shown


def test_redacted_error_keeps_its_type():
    with pytest.raises(ValueError, match=r"^no https://host$"), redacting():
        raise ValueError("no https://me:pw@host")


@pytest.mark.parametrize(
    "name",
    [
        *("MYSQL_PWD", "GITHUB_PAT", "API_KEY_PROD", "DB_PW", "HF_TOKEN_READ", "GPG_PASSPHRASE"),
        *("DB_PASS_2", "SECRET_KEY_BASE", "apiKey", "AWS_ACCESS_KEY_ID", "AUTHTOKEN", "db_passwd"),
    ],
)
def test_a_credential_is_known_by_a_word_anywhere_in_its_name(monkeypatch, name):
    monkeypatch.setenv(name, "correct-horse")
    assert without_credentials("tried correct-horse") == "tried ***"
    assert secret_variables()[name] == "correct-horse"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("OPENAI_KEY", "sk-4fT9a0LmQ2xZ7bN1cV8d", True),
        ("LABEL_KEY", "pixel_values", False),
        ("S3_KEY", "runs/4fT9a0LmQ2xZ7bN1cV8d/rows.csv", False),
        ("EOS_TOKEN", "endoftext", False),
        ("TURN_TOKEN", "<|im_end|>", False),
        ("MAX_TOKENS", "1000000", False),
        ("PASSWORD_FILE", "secrets/db", False),
        ("TOKEN_COLUMN", "wordpieces", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__, False),
        ("PATH_TO_PATCHES", "patches/all", False),
    ],
    ids=lambda value: value if str(value).isupper() else "",
)
def test_other_keys_and_tokens_are_no_credentials(name, value, secret):
    assert is_secret(name, value) == secret
