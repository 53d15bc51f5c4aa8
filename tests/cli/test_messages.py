import logging
from pathlib import Path

import pytest

from crowd_yolo_mmdet.cli import build_parser
from crowd_yolo_mmdet.cli.messages import get_flags, rewrite_parameters, show_logs


def parse_flags(*arguments):
    return get_flags(build_parser().parse_args(arguments).parser)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `bit_depth`.", "Pass --bit-depth."),
        ("`bit_depth=12` or `resume=True`", "--bit-depth 12 or --resume"),
        ("`score_thr` and `model.bf16`", "`score_thr` and `model.bf16`"),
        ("`config` is positional", "`config` is positional"),
    ],
)
def test_only_options_of_the_running_verb_become_flags(message, expected):
    assert rewrite_parameters(message, parse_flags("train", "config.py")) == expected


def test_nested_verbs_have_their_own_flags():
    assert parse_flags("labels", "check", "scans")["json"] == "--json"
    assert "recompute" not in parse_flags("labels", "check", "scans")


def test_info_logs_reach_stderr_only_inside_the_command(capsys):
    logger = logging.getLogger("crowd_yolo_mmdet.apis.example")
    with show_logs({"clean": "--clean"}):
        logger.debug("hidden")
        logger.info("Add `clean`.")
        logger.warning("few scans")
    logger.info("hidden")
    assert capsys.readouterr() == ("", "Add --clean.\nwarning: few scans\n")


def test_data_is_repeatable_and_operating_points_are_exclusive():
    parse = build_parser().parse_args
    args = parse(["train", "config.py", "--data", "a", "--data", "b", "--data", "c"])
    assert args.data == [Path("a"), Path("b"), Path("c")]
    assert args.false_alarm_rate is None and args.false_per_image is None
    for arguments in (["--false-alarm-rate", "0.1", "--false-per-image", "1"], ["--false-alarm-rate", "5"]):
        with pytest.raises(SystemExit):
            parse(["train", "config.py", *arguments])
