"""Files that langcode makes in a folder that cells can write never follow a link that is already there."""

import os
import secrets
import sys

import pytest

from langcode._kernel.transfer import file_access
from langcode.jupyter._backends.local.channels import Channels

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Making a link needs a privilege there.")


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other").write_text("kept")
    return tmp_path / "other"


def test_a_connection_file_is_new_and_private(other, tmp_path, monkeypatch):
    assert os.stat(Channels(str(tmp_path), print).file).st_mode & 0o777 == 0o600
    monkeypatch.setattr(secrets, "token_hex", lambda _: "known")
    (tmp_path / "known.json").symlink_to(other)
    with pytest.raises(FileExistsError):
        Channels(str(tmp_path), print)
    assert other.read_text() == "kept"


@pytest.mark.parametrize("offset", [0, 2])
def test_an_uploads_draft_is_not_a_link(other, tmp_path, offset):
    (tmp_path / ".known.part").symlink_to(other)
    with pytest.raises(OSError):
        file_access.upload(str(tmp_path), "new", "known", offset, False, b"lost")
    assert other.read_text() == "kept"
