"""The command's argument parsers, for tests of its flags."""

import argparse
from unittest import mock

import pytest

from lch_lens.cli import main


def parser_of(command):
    """Return a subcommand's parser, which is caught as it is about to print its help."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        pytest.raises(SystemExit),
    ):
        main([command, "--help"])
    return print_help.call_args.args[0]
