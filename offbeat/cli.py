"""The `offbeat` command. Heavy imports wait until a command needs them, so `--help` is instant."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from offbeat import ConfigError, DataError, OffbeatError
from offbeat.arguments import parse
from offbeat.configs import hiding
from offbeat.configs.text import printable
from offbeat.runtime import stop

if TYPE_CHECKING:
    from offbeat.configs.schema import Config
    from offbeat.launch.launchers.ray_cluster import OwnCluster
    from offbeat.planning.hardware import Hardware

_PLACES = ("run_dir", "model_dir", "sweep_dir", "path", "url")


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = parse(argv)
    return exit_code(lambda: run(args, argv))


def exit_code(command: Callable[[], None]) -> int:
    """2 for a mistake in the config or data, and 1 for a run that failed."""
    try:
        command()
    except (OffbeatError, OSError) as error:
        _say(f"error: {error}")
        return 2 if isinstance(error, ConfigError | DataError) else 1
    except stop.Stopped:
        print("Stopped. The same command with this run's run.dir resumes.", file=sys.stderr)
        return stop.EXIT_CODE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def run(args: argparse.Namespace, argv: list[str]) -> None:
    from offbeat.launch.launchers import torchrun
    from offbeat.runtime.process_setup import prepare_process

    prepare_process()
    if torchrun.is_rank():
        if args.command in ("eval", "check", "improve") or getattr(args, "multirun", False):
            raise ConfigError("This command starts its own processes. Run it without torchrun.")
        if args.command == "serve" or (args.command == "train" and not args.show_config):
            torchrun.run_rank(argv)
    _COMMANDS[args.command](args)


def _train(args: argparse.Namespace) -> None:
    from offbeat.configs.compose import compose, to_yaml, with_references

    if args.multirun:
        _sweep(args)
    elif args.show_config:
        config = compose(args.overrides, args.config)
        _print(with_references(config), args.json, to_yaml(config).rstrip())
    else:
        with stop.listening() as signals:
            train(compose(args.overrides, args.config), args.json, signals)


def _sweep(args: argparse.Namespace) -> None:
    from offbeat.sweep.driver import sweep

    if args.show_config:
        raise ConfigError("-m does not work with --show-config.")
    outcome = sweep(args.overrides, args.config)
    _print(outcome, args.json, outcome.describe())
    outcome.check()


def _eval(args: argparse.Namespace) -> None:
    from offbeat.configs.compose import compose
    from offbeat.evaluation.command import evaluate

    config = compose(args.overrides, args.config, trains=False)
    with stop.listening() as signals:
        scores = evaluate(config, _say, signals)
    _print(scores, args.json, scores.describe())


def _check(args: argparse.Namespace) -> None:
    from offbeat.configs.compose import compose

    check(compose(args.overrides, args.config), args)


def _plan(args: argparse.Namespace) -> None:
    from offbeat.planning.command import Lengths, plan

    lengths = Lengths(args.prompt_tokens, args.answer_tokens, args.tool_seconds or 0, args.run)
    planned = plan(args.overrides, args.config, _hardware(args), lengths)
    _print(planned, args.json, planned.describe())


def _serve(args: argparse.Namespace) -> None:
    from offbeat.configs.compose import compose

    with stop.listening() as signals:
        serve(compose(args.overrides, args.config, trains=False), args.json, signals)


def _improve(args: argparse.Namespace) -> None:
    from offbeat.configs.compose import read_config
    from offbeat.improving import command
    from offbeat.runtime.child_process import ending_new_children

    config = read_config(args.overrides, args.config, method="sft")
    with stop.listening() as signals, contextlib.redirect_stdout(sys.stderr):  # an adapter's prints
        stop.shield_children()
        with ending_new_children():
            outcome = (
                command.plan(config) if args.dry_run else command.improve(config, _say, signals)
            )
    _print(outcome, args.json, outcome.describe())


def _status(args: argparse.Namespace) -> None:
    from offbeat.improving.summary import summarise
    from offbeat.reporting.status import standing

    current = summarise(args.run) if _is_improvement(args.run) else standing(args.run)
    _print(current, args.json, current.describe())


def _report(args: argparse.Namespace) -> None:
    from offbeat.improving.page import report_rounds
    from offbeat.reporting.report import report

    has_rounds = any(map(_is_improvement, args.runs))
    written = (report_rounds if has_rounds else report)(args.runs, args.out)
    _print(written, args.json, f"The report is in {written.path}")


def _export(args: argparse.Namespace) -> None:
    from offbeat.export import export

    with stop.listening() as signals, signals.reacting(signals.check):
        try:
            exported = export(args.run, args.step, args.out, args.merged)
        finally:
            signals.check()  # torch's reader turns a stop into an error of its own
    _print(exported, args.json, f"Step {exported.step} is in {exported.model_dir}")


def _methods(args: argparse.Namespace) -> None:
    from offbeat import methods

    entries = methods.find(args.query, args.failure)
    _print(entries, args.json, methods.describe(entries, args.query))


def _route(args: argparse.Namespace) -> None:
    from offbeat.router.command import ACTIONS

    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # for what a user's router prints
        ACTIONS[args.action](args, lambda it, text: _print(it, args.json, text, stdout), _say)


_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "check": _check,
    "plan": _plan,
    "serve": _serve,
    "improve": _improve,
    "status": _status,
    "report": _report,
    "export": _export,
    "methods": _methods,
    "route": _route,
}


# These three also start under torchrun or Slurm, which bring their own signals or cluster.
def train(
    config: "Config", as_json: bool, signals: stop.Stop, own_cluster: "OwnCluster | None" = None
) -> None:
    stop.shield_children()
    from offbeat.launch import controller
    from offbeat.launch.monitor.display import Display
    from offbeat.runtime.process_setup import collect_garbage_rarely

    collect_garbage_rarely()
    display = Display(sys.stderr if as_json else sys.stdout)
    result = controller.run(config, display, signals, own_cluster)
    display.summary(result.evaluations, result.model_dir)
    if as_json:
        _print(result, True, "")


def serve(
    config: "Config", as_json: bool, signals: stop.Stop, own_cluster: "OwnCluster | None" = None
) -> None:
    stop.shield_children()
    from offbeat.configs.extras import require
    from offbeat.runtime.files import make_output_private
    from offbeat.runtime.process_setup import collect_garbage_rarely, hidden

    for package in ("tinker", "pyrage"):
        require(package, "`offbeat serve`")
    with hidden("torch"):
        from offbeat.serving import command

    def announce(serving: command.Serving) -> None:
        if serving.api_key:
            make_output_private()
        _print(serving, as_json, serving.describe())

    collect_garbage_rarely()
    command.serve(config, announce, _say, signals, own_cluster)


def check(
    config: "Config", args: argparse.Namespace, own_cluster: "OwnCluster | None" = None
) -> None:
    from offbeat.checking import command

    hardware = _hardware(args) if args.gpu else None
    wishes = command.Wishes(args.fetch, hardware, args.skip_reward, args.rehearse, args.cluster)
    checked = command.check(config, wishes, own_cluster)
    _print(checked, args.json, checked.describe())
    if args.strict and checked.warnings:
        raise ConfigError("With --strict, a warning is a mistake.")


def _is_improvement(path: Path) -> bool:
    from offbeat.improving.folder import Folder

    return Folder(path).marker.exists()


def _hardware(args: argparse.Namespace) -> "Hardware":
    from offbeat.planning.hardware import describe_hardware

    per_node = 8 if args.gpus_per_node is None else args.gpus_per_node
    return describe_hardware(args.gpu, args.gpus, per_node, args.gpu_memory)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _print(result: object, as_json: bool, text: str, file: TextIO | None = None) -> None:
    import msgspec

    if as_json and hiding.table():  # a script needs the real place of a command's output
        result = msgspec.to_builtins(result)
        places = {k: result[k] for k in _PLACES if isinstance(result, dict) and k in result}
        result = hiding.hidden_in(result) | places if places else hiding.hidden_in(result)
    print(
        msgspec.json.encode(result).decode() if as_json else printable(text), file=file, flush=True
    )
