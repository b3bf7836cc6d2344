import pytest

from rowdeal.sources.files.storage import delta_options, lance_options, public, redact, settings

OURS = {"access_key_id": "k", "secret_access_key": "s/1", "region": "r", "endpoint": "http://h:1"}


@pytest.mark.parametrize(
    ("options", "uri"),
    [
        (OURS, "s3://b/p"),
        (
            {
                "key": "k",
                "secret": "s/1",
                "client_kwargs": {"endpoint_url": "http://h:1/", "region_name": "r"},
            },
            "s3a://b",
        ),
        (
            {f"AWS_{name.upper()}": value for name, value in OURS.items()} | {"allow_http": "true"},
            "s3://b",
        ),
        (None, "s3://k:s%2F1@b/p?region=r&endpoint_override=h:1&scheme=http"),
    ],
)
def test_every_spelling_means_the_same(options, uri):
    assert settings(options, uri) == OURS
    translated = {f"aws_{name}": value for name, value in OURS.items()} | {"allow_http": "true"}
    assert lance_options(options, uri) == translated
    assert set(delta_options(options, uri).values()) == set(translated.values())


def test_unknown_and_incomplete_options_are_errors_that_show_no_value():
    with pytest.raises(ValueError, match="unknown key 'secrt'") as error:
        settings({"secrt": "hunter2"}, "s3://b")
    assert "hunter2" not in str(error.value)
    with pytest.raises(ValueError, match="needs both"):
        settings({"key": "k"}, "s3://b")
    assert lance_options({"token": "anon"}, "gs://b") == {"google_skip_signature": "true"}


def test_credentials_are_removed_from_text():
    assert public("at s3://key:12/a+b@bucket/p and more") == "at s3://bucket/p and more"
    assert public("https://me:p@ss@host:80/a@b.csv?sig=x&y=z") == "https://host:80/a@b.csv"
    assert public("http://host:80/a@b") == "http://host:80/a@b"
    options = {"region": "north", "secret": "a/b+cd", "headers": {"Authorization": "Bearer t0ken"}}
    assert redact("north a/b+cd a%2Fb%2Bcd t0ken", options) == "north *** *** ***"
