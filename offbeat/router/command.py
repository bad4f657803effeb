"""The four actions of `offbeat route`."""

import argparse
import asyncio
import importlib.util
import math
import os
import secrets
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import numpy as np

from offbeat.configs.embedding import DEFAULT_EMBEDDING
from offbeat.configs.errors import ConfigError
from offbeat.configs.extras import require
from offbeat.configs.sections.base import check_url
from offbeat.output import Say
from offbeat.router import comparison
from offbeat.router.fitted import FittedRouter, is_router_file, short_name
from offbeat.router.kinds import PLAIN_KINDS
from offbeat.router.measures import threshold_for
from offbeat.router.outcomes import read_outcomes, read_prompts
from offbeat.router.switch import Side, Switch, key_variable
from offbeat.runtime.files import make_output_private

Show = Callable[[object, str], None]  # a result, and the same as text

KEY_VARIABLE = "OFFBEAT_ROUTER_API_KEY"


def fit(args: argparse.Namespace, show: Show, say: Say) -> None:
    if ".py:" in args.kind:
        raise ConfigError(f"{args.kind} needs no fitting. Give it in place of a router's file.")
    if args.kind in PLAIN_KINDS and args.embedding != DEFAULT_EMBEDDING:
        raise ConfigError(f"--embedding has no effect on --kind {args.kind}, which embeds nothing.")
    path = args.out or Path(f"{args.kind}.router")
    if path.exists() and not is_router_file(path):
        raise ConfigError(f"--out would overwrite {path}, which is no router.")
    outcomes = read_outcomes(args.outcomes, args.weak, args.strong, say)
    router = FittedRouter.fit(args.kind, args.embedding, outcomes)
    router.save(path)
    apgr = None
    if comparison.has_gap(outcomes):
        apgr = comparison.measure(args.kind, router.held_out, outcomes).apgr
    else:
        say("The strong model does no better than the weak one, on average. Are they swapped?")
    count = len(outcomes.prompts)
    quality = "" if apgr is None else f", with a held-out APGR of {apgr:.3f}"
    show(
        {"path": str(path), "kind": args.kind, "prompts": count, "apgr": apgr},
        f"Fitted on {count:,} prompts{quality}.\nNext: offbeat route calibrate {path} --share 0.3",
    )


def calibrate(args: argparse.Namespace, show: Show, say: Say) -> None:
    router = FittedRouter.open(args.router)
    scores = router.score_as_unseen(read_prompts(args.prompts)) if args.prompts else router.held_out
    if not len(scores):
        raise ConfigError(f"{args.router} was fitted on no prompts. Give some with --prompts FILE.")
    threshold = threshold_for(scores, args.share)
    share = float((scores >= threshold).mean())
    if abs(share - args.share) > 0.03:
        say("No threshold comes closer, since there are few prompts or many share one score.")
    margin = 1.96 * math.sqrt(share * (1 - share) / len(scores))
    if margin > 0.03:
        say(f"With so few prompts, the share on new ones may be {100 * margin:.0f} points off.")
    model = f"router-{short_name(args.router)}-{np.format_float_positional(threshold, trim='0')}"
    result = {"threshold": threshold, "share": share, "model": model}
    show(
        result | {"prompts": len(scores), "margin": margin},
        f"A threshold of {threshold} sends {share:.1%} of {len(scores):,} prompts to the strong "
        f"model.\nAsk for the model {model}",
    )


def evaluate(args: argparse.Namespace, show: Show, say: Say) -> None:
    if args.plot:
        require("matplotlib", "--plot")
        if args.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
            raise ConfigError(f"--plot {args.plot} must end in .svg, .png or .pdf.")
    outcomes = read_outcomes(args.outcomes, args.weak, args.strong, say)
    folds = outcomes.folds(args.folds, args.seed)
    results = comparison.compare(outcomes, args.routers, args.embedding, folds, say)
    show(results, comparison.table(results))
    by_default = not args.json and importlib.util.find_spec("matplotlib")
    if path := args.plot or (Path("routers.svg") if by_default else None):
        comparison.plot(results, path)
        say(f"The plot is in {path}")


def serve(args: argparse.Namespace, show: Show, say: Say) -> None:
    from offbeat.rollout.gateway.server import serve as listen
    from offbeat.router.server import RouterServer, Upstream, upstream_session

    def upstream(side: Side, url: str, model: str) -> Upstream:
        check_url(url, f"--{side}-url", key_variable(side))
        return Upstream(url, model, _key(key_variable(side)))

    weak = upstream("weak", args.weak_url, args.weak_model)
    strong = upstream("strong", args.strong_url, args.strong_model)
    own_key = _key(KEY_VARIABLE)
    switch, key = Switch(args.routers), own_key or f"sk-{secrets.token_hex(16)}"
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    host = f"[{args.host}]" if family == socket.AF_INET6 else args.host
    try:
        listener = socket.create_server((args.host, args.port), family=family)
    except OSError as error:
        raise ConfigError(f"Can't listen on {host}:{args.port}: {error.strerror}.") from None
    url = f"http://{host}:{listener.getsockname()[1]}/v1"

    async def run() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with upstream_session(args.timeout) as session:
            server = RouterServer(switch, {"weak": weak, "strong": strong}, key, session, say)
            runner = await listen(server.handle, listener)
            models = [f"router-{name}-THRESHOLD" for name in switch.routers]
            if not own_key:
                make_output_private()
            show(
                {"url": url, "api_key": None if own_key else key, "models": models},
                f"Serving {', '.join(models)} at {url}\n"
                f"The API key is {f'that of {KEY_VARIABLE}' if own_key else key}",
            )
            await stopped.wait()
            await runner.cleanup()

    asyncio.run(run())


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{variable} holds characters that no API key has.")
    return key


ACTIONS = {"fit": fit, "calibrate": calibrate, "eval": evaluate, "serve": serve}
