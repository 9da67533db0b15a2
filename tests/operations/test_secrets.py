import pytest

from trainrelay.secrets import redacting, without_credentials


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
        ("USE_AUTH", "true", "true", "true"),
    ],
)
def test_secrets_are_masked_and_other_text_stays(monkeypatch, name, value, text, shown):
    monkeypatch.setenv(name, value)
    assert without_credentials(text) == shown


def test_redacted_error_keeps_its_type():
    with pytest.raises(ValueError, match=r"^no https://host$"), redacting():
        raise ValueError("no https://me:pw@host")
