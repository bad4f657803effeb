"""The `offbeat` command. Heavy imports wait until a command needs them, so `--help` is instant."""

import argparse
import signal
import sys
from pathlib import Path

from offbeat import ConfigError, DataError, OffbeatError, __version__

_TRAIN_HELP = """\
examples:
  offbeat train recipe=quickstart
  offbeat train model.path=Qwen/Qwen3-8B data.train=math.parquet reward=math engine=sglang
  torchrun --nproc-per-node 2 -m offbeat train recipe=quickstart parallel.pp=2

docs/configuration.md lists every key, and --show-config prints their values."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "offbeat", description="Asynchronous reinforcement learning for language models."
    )
    parser.add_argument("--version", action="version", version=f"offbeat {__version__}")
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train",
        help="train a model",
        epilog=_TRAIN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    train.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE.yaml",
        help="a config file of your own",
    )
    train.add_argument("--show-config", action="store_true", help="print the config and stop")
    train.add_argument("--json", action="store_true", help="print only the result, as JSON")
    return parser


def main(argv: list[str] | None = None) -> int:
    """Exits with 2 for a mistake in the config or data, and with 1 for a run that failed."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args, rest = parser.parse_known_args(argv)  # overrides may stand on both sides of a flag
    if flags := [item for item in rest if item.startswith("-")]:
        parser.error(f"{flags[0]} is not a flag. Config keys are written as key=value.")
    if len(args.config) > 1:
        parser.error("--config takes one file.")
    args.overrides += rest
    try:
        _train(args, argv)
    except (OffbeatError, OSError) as error:
        from offbeat.launch.display import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | DataError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _train(args: argparse.Namespace, argv: list[str]) -> None:
    import asyncio

    import msgspec

    from offbeat.configs.compose import compose, to_yaml
    from offbeat.launch.controller import run_job
    from offbeat.launch.display import Display
    from offbeat.launch.launchers import torchrun
    from offbeat.launch.preflight import preflight
    from offbeat.launch.process_setup import prepare_process

    prepare_process()
    if torchrun.is_rank() and not args.show_config:
        torchrun.run_rank(argv)
    config = compose(args.overrides, *args.config)
    if args.show_config:
        print(msgspec.json.encode(config).decode() if args.json else to_yaml(config).rstrip())
        return
    ranks, meeting = torchrun.take_handover()
    display = Display(sys.stderr if args.json else sys.stdout)
    result = asyncio.run(run_job(preflight(config, ranks), meeting, display))
    display.summary(result.evaluations, result.model_dir)
    if args.json:
        print(msgspec.json.encode(result).decode())
