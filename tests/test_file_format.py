"""A `Format` opens what it wrote, and refuses files that are damaged, newer or of another kind."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch

from lch_lens import DataError
from lch_lens.files import Format, read_tensors

FORMAT = Format("sample", 2, "Sample.save", fields_key="settings", remedy="Make it again.")
TENSORS = {"weights": torch.arange(4.0), "nothing": torch.zeros(0, 3)}


def saved_with(path, **changes):
    """Save a file, and then change its metadata. None removes a key."""
    FORMAT.save(path, TENSORS, {"seed": 1})
    metadata = read_tensors(path)[1] | changes
    safetensors.torch.save_file(TENSORS, path, {key: value for key, value in metadata.items() if value is not None})
    return path


def test_a_file_comes_back_as_it_was_saved(tmp_path):
    path = saved_with(tmp_path / "file")
    tensors, fields = FORMAT.load(path)
    torch.testing.assert_close(tensors, TENSORS)
    assert fields == {"seed": 1}
    assert set(read_tensors(path)[1]) == {"format", "version", "settings", "sha256"}


@pytest.mark.parametrize("may_lack_checksum", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": '{"seed": 2}'}, "damaged.*Make it again"),
        ({"version": "3"}, "newer"),
        ({"format": "lch_lens.other"}, "lch_lens.other"),
        ({"format": "pt", "sha256": None}, "wasn't written by Sample.save"),
        ({"settings": "{", "sha256": None}, "damaged"),
    ],
)
def test_a_changed_file_is_refused(tmp_path, may_lack_checksum, changes, message):
    with pytest.raises(DataError, match=message):
        replace(FORMAT, may_lack_checksum=may_lack_checksum).load(saved_with(tmp_path / "file", **changes))


def test_a_file_without_a_checksum_opens_only_if_its_format_allows_it(tmp_path):
    path = saved_with(tmp_path / "file", sha256=None)
    assert replace(FORMAT, may_lack_checksum=True).load(path)[1] == {"seed": 1}
    with pytest.raises(DataError, match="damaged"):
        FORMAT.load(path)
