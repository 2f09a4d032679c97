"""The release's tables and columns, and what its commands wrote."""

import json

import pytest
from release import observed
from release.compatible import frozen, lost


@pytest.mark.parametrize("call", frozen("tables"))
@pytest.mark.slow
def test_a_call_gives_every_table_and_column_that_it_gave(call):
    assert lost(frozen("tables")[call], observed.columns(observed.TABLES[call]())) == []


@pytest.mark.slow
@pytest.mark.parametrize("command", observed.COMMANDS)
def test_a_command_writes_every_file_key_and_column_that_it_wrote(command, tmp_path):
    observed.run(*observed.COMMANDS[command], "--out", tmp_path)
    assert lost(frozen("reports")[command], observed.report(tmp_path)) == []


@pytest.mark.slow
def test_segment_prints_every_key_that_it_printed(tmp_path, capsys):
    from byte_model import save_byte_model

    lm = save_byte_model(tmp_path / "lm")
    (tmp_path / "prompt.txt").write_text("tea -> drink\ncat -> pet\nmilk ->\n")
    capsys.readouterr()
    observed.run("segment", tmp_path / "prompt.txt", "--lm", lm, "--json")
    keys = observed.key_paths(json.loads(capsys.readouterr().out))
    assert lost(frozen("reports")["segment"]["--json"], keys) == []
