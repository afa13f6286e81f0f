"""Exit statuses, error messages and help of `medseg`."""

import os
import pickle
from pathlib import Path

import pytest

from bundles import __version__
from bundles.cli import medseg
from bundles.config.catalog import BUNDLE_NAMES
from bundles.utils.errors import InputError
from tests.utils.phantoms import create_2d_phantom, save_image
from tests.utils.tiny_bundles import build_bundle_command, run_cli, run_python


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train BUNDLE data --epocs 3", "Did you mean '--epochs'"),
        ("segmnt BUNDLE data", "Did you mean 'segment'"),
        ("segment fm_unet_bus data", "Did you mean 'fm_unet_busi'"),
        ("segment BUNDLE", "Missing argument 'INPUT'"),
        ("train BUNDLE", "Missing argument 'DATASET_DIR'"),
        ("crossval BUNDLE data", "Missing option '-o' / '--output_dir'"),
        ("segment BUNDLE a.png b.png", "unexpected extra argument (b.png)"),
        ("segment BUNDLE a.png --input b.png", "INPUT is given both"),
        ("segment BUNDLE data --tta=maybe", "True or False"),
        ("segment BUNDLE data --output_dir", "requires a value"),
        ("segment BUNDLE data --output_dir --tta", "requires a value"),
        ("segment BUNDLE data --precision fp64", "fp64"),
        ("segment BUNDLE data --device tpu9", "tpu9"),
        ("segment BUNDLE data", "data: is an empty"),
        ("train BUNDLE data --epochs many", "not a valid integer"),
        ("train BUNDLE data --minutes inf", "expected a finite number"),
        ("train BUNDLE data --network_args csi", "expected a dictionary"),
        ("train BUNDLE data --epochs 0", "greater than 0"),
        ("train BUNDLE data --preset papr", "Did you mean 'paper'"),
        ("train BUNDLE --resume data", "run.json"),
        ("evaluate BUNDLE nowhere", "does not exist"),
    ],
)
def test_user_error_prints_one_line(command_line, expected_message, tiny_bundles, capsys):
    Path("data").mkdir()
    arguments = [tiny_bundles["busi"] if argument == "BUNDLE" else argument for argument in command_line.split()]

    assert run_cli(*arguments) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert expected_message in line
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_directory_without_cases_prints_an_error_without_traceback(tiny_bundles, capsys):
    Path("data").mkdir()

    assert run_cli("train", tiny_bundles["busi"], "data") == 1

    assert capsys.readouterr().err.startswith(f"error: {Path('data').absolute()}: contains no labeled cases")
    assert [path.name for path in Path().iterdir()] == ["data"]


def make_inference_raise(monkeypatch, error_type):
    def raise_error(*args, **kwargs):
        raise error_type

    monkeypatch.setattr("bundles.config.runner.run_bundle", raise_error)


def test_keyboard_interrupt_returns_130(monkeypatch):
    make_inference_raise(monkeypatch, KeyboardInterrupt)

    assert run_cli("segment", "fm_unet_busi", "x.png") == 130


def test_internal_error_propagates(monkeypatch):
    make_inference_raise(monkeypatch, EOFError)

    with pytest.raises(EOFError):
        run_cli("segment", "fm_unet_busi", "x.png")


def test_monai_bundle_run_rejects_mistyped_override(tiny_bundles):
    result = run_python(*build_bundle_command(tiny_bundles["busi"], "training", "--epocs", 3), check=False)

    assert result.returncode == 1
    assert result.stderr.endswith("Unknown option 'epocs'. Did you mean 'epochs'?\n")


@pytest.mark.parametrize(
    ("arguments", "expected_texts"), [(["list"], BUNDLE_NAMES), (["segment", "--help"], ["--output_dir"])]
)
def test_informational_command_does_not_import_torch(arguments, expected_texts):
    program = "import sys; from bundles.cli import main; main(); assert 'torch' not in sys.modules"

    output = run_python("-c", program, *arguments).stdout

    assert all(text in output for text in expected_texts)


@pytest.mark.parametrize("name", medseg.commands)
def test_help_describes_every_parameter(name, capsys):
    assert run_cli(name, "-h") == 0

    assert capsys.readouterr().out.startswith(f"Usage: medseg {name}")
    assert all(parameter.help for parameter in medseg.commands[name].params)


def test_empty_command_line_lists_commands(capsys):
    assert run_cli() == 0

    output = capsys.readouterr().out
    assert all(f"\n  {name} " in output for name in medseg.commands)


def test_version_option_prints_version(capsys):
    assert run_cli("--version") == 0
    assert capsys.readouterr().out == f"medseg {__version__}\n"


def test_process_prints_no_library_output(tiny_bundles):
    image_path = save_image("x.png", create_2d_phantom()[0])

    result = run_python("-m", "bundles.cli", "segment", tiny_bundles["busi"], image_path)

    assert result.stdout == ""
    assert result.stderr.splitlines() == [
        "Masks: 1 written. See segmentations/x_seg.png",
        "0 of 1 cases are flagged. Review them in segmentations/review.html",
    ]


def test_killed_process_leaks_no_semaphore():
    program = "import os, tqdm, bundles.cli; bundles.cli.run_program(); tqdm.tqdm(disable=True); os._exit(0)"

    assert run_python("-c", program, "list").stderr == ""


def test_output_escapes_characters_outside_console_encoding():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}

    result = run_python("-m", "bundles.cli", "copy", "fm_unet_stare", "眼", env=environment)

    assert result.stdout == "\\u773c\n"
    assert Path("眼/models/model.pt").exists()


def test_input_error_survives_pickling():
    error = pickle.loads(pickle.dumps(InputError(Path("a.png"), "is empty.")))

    assert (type(error), str(error)) == (InputError, "a.png: is empty.")


def test_unreadable_bundle_directory_does_not_select_shipped_bundle(monkeypatch, capsys):
    original_stat = os.stat

    def deny_bundle_access(path, **options):
        if str(path).startswith("fm_unet_stare/"):
            raise PermissionError(13, "Permission denied", str(path))
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", deny_bundle_access)

    assert run_cli("segment", "fm_unet_stare", save_image("x.png", create_2d_phantom()[0])) == 1
    assert "Permission denied: 'fm_unet_stare/" in capsys.readouterr().err


def test_copy_preserves_existing_destination(tiny_bundles, capsys):
    assert run_cli("copy", tiny_bundles["busi"], "copy") == 0

    assert run_cli("copy", tiny_bundles["acdc"], "copy") == 1

    assert "exists already" in capsys.readouterr().err
    assert Path("copy/models/model.pt").read_bytes() == (tiny_bundles["busi"] / "models/model.pt").read_bytes()
