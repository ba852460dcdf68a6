from helpers import check_passes_on


def test_the_hardware_check_passes_on_the_cpu(capsys, monkeypatch):
    check_passes_on("mindspore", capsys, monkeypatch)
